import { createServer, type IncomingMessage, type Server, type ServerResponse } from 'node:http';

import type { Chat } from './chat.ts';
import type { Metrics } from './metrics.ts';
import { AnswerStream, sendAnswer, sendError, sendJson } from './reply.ts';
import { parseChatRequest, RequestError } from './request.ts';

const LOOPBACK = /^(127\.0\.0\.1|localhost)(:\d+)?$/i;

export function createChatServer(chat: Chat, metrics: Metrics, maxBodyBytes: number): Server {
  async function complete(
    incoming: IncomingMessage,
    response: ServerResponse,
    signal: AbortSignal,
  ) {
    const request = parseChatRequest(await readBody(incoming, maxBodyBytes));
    const stream = request.stream ? new AnswerStream(response, chat.name) : undefined;
    const answer = await chat.answer(request, signal, (i, text) => stream?.text(i, text));
    metrics.countTokens(answer);
    signal.throwIfAborted();
    if (stream) stream.end(answer, request.stream_options?.include_usage ?? false);
    else sendAnswer(response, chat.name, answer);
    metrics.countRequest('completed');
  }

  async function route(incoming: IncomingMessage, response: ServerResponse, signal: AbortSignal) {
    // A web page can reach loopback under a name of its own.
    if (!LOOPBACK.test(incoming.headers.host ?? '')) {
      throw new RequestError(403, 'forbidden_host', 'The host must be 127.0.0.1 or localhost');
    }
    const action = `${incoming.method} ${incoming.url?.split('?')[0]}`;
    switch (action) {
      case 'POST /v1/chat/completions':
        return complete(incoming, response, signal);
      case 'GET /v1/models': {
        const model = { id: chat.name, object: 'model', created: 0, owned_by: 'local' };
        return sendJson(response, 200, { object: 'list', data: [model] });
      }
      case 'GET /metrics':
        response.setHeader('content-type', metrics.registry.contentType);
        return void response.end(await metrics.registry.metrics());
      default:
        throw new RequestError(404, 'unknown_url', `There is no ${action}`);
    }
  }

  return createServer((incoming, response) => {
    const hangUp = new AbortController();
    response.on('close', () => hangUp.abort());
    route(incoming, response, hangUp.signal).catch((error: Error) => {
      if (hangUp.signal.aborted) {
        metrics.countRequest('cancelled');
      } else if (error instanceof RequestError) {
        metrics.countRequest('refused');
        sendError(response, error);
      } else {
        metrics.countRequest('failed');
        console.error(error);
        sendError(response, new RequestError(500, 'internal_error', error.message));
      }
    });
  });
}

async function readBody(incoming: IncomingMessage, maxBytes: number): Promise<string> {
  // A web page cannot send this type to another origin without asking first.
  if (!/^application\/json\b/i.test(incoming.headers['content-type'] ?? '')) {
    throw new RequestError(
      415,
      'unsupported_media_type',
      'The content-type must be application/json',
    );
  }
  const chunks: Buffer[] = [];
  let bytes = 0;
  for await (const chunk of incoming.iterator({ destroyOnReturn: false })) {
    bytes += chunk.length;
    if (bytes > maxBytes) break;
    chunks.push(chunk);
  }
  if (bytes <= maxBytes) return Buffer.concat(chunks).toString();
  incoming.resume(); // a client that cannot finish sending would not see the refusal
  throw new RequestError(
    413,
    'request_too_large',
    `The body is over the limit of ${maxBytes} bytes`,
  );
}
