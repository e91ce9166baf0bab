"""Runs one peer for bench/support/peers.ts: a line of JSON in, a line of JSON out.

A request either calls a function of the peer's module, which sets up a job and returns it as a
dictionary of functions (or None, if it cannot), or calls one of those functions.
"""

import importlib
import json
import os
import sys


def serve(peer, replies):
    jobs = []
    for line in sys.stdin:
        request = json.loads(line)
        if "job" in request:
            reply = jobs[request["job"]][request["call"]]()
        else:
            jobs.append(getattr(peer, request["call"])(**request["options"]))
            reply = jobs[-1] and {"job": len(jobs) - 1, "calls": list(jobs[-1])}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    # Whatever a library prints goes to stderr, and cannot be taken for a reply.
    reply_stream = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    serve(importlib.import_module(f"{sys.argv[1]}_peer"), reply_stream)
