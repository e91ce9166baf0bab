// Scenarios for events, untracked buffers and two queues.
#include <chrono>
#include <thread>

#include "rig.h"

namespace {

// Adds 1 to 128 words, in an encoder of its own.
void increment(Rig& rig) {
  rig.begin();
  rig.dispatch();
  rig.end();
}

using Pair = std::function<void(Rig& first, Rig& second, id<MTLSharedEvent> event, bool faulty)>;

// Two queues with one buffer.
Scenario onTwoQueues(const Pair& use) {
  return [use](Rig& first, bool faulty) {
    Rig second;
    second.buffer = first.buffer;
    use(first, second, first.makeEvent(), faulty);
  };
}

Scenario untracked(const Scenario& use) {
  return [use](Rig& rig, bool faulty) {
    rig.buffer = rig.makeBuffer(MTLResourceHazardTrackingModeUntracked);
    std::iota(rig.words(), rig.words() + Rig::kWords, 0);
    use(rig, faulty);
  };
}

}  // namespace

// Those that race add 2 to each word when they are right.
void addQueueScenarios(Scenarios& all) {
  all["missing event wait"] =
      onTwoQueues([](Rig& first, Rig& second, id<MTLSharedEvent> event, bool faulty) {
        if (!faulty) [second.commands encodeWaitForEvent:event value:1];
        increment(second);
        id<MTLCommandBuffer> consumer = second.commit();
        increment(first);
        [first.commands encodeSignalEvent:event value:1];
        id<MTLCommandBuffer> producer = first.commit();
        await(consumer);
        await(producer);
      });
  all["early signal"] =
      onTwoQueues([](Rig& first, Rig& second, id<MTLSharedEvent> event, bool faulty) {
        if (faulty) [first.commands encodeSignalEvent:event value:1];
        increment(first);
        [first.commands encodeSignalEvent:event value:2];
        first.commit();
        [second.commands encodeWaitForEvent:event value:1];
        increment(second);
        second.finish();
      });
  all["signal in a later command buffer"] =
      onTwoQueues([](Rig& first, Rig& second, id<MTLSharedEvent> event, bool faulty) {
        increment(first);
        if (faulty) first.commit();
        [first.commands encodeSignalEvent:event value:1];
        first.commit();
        [second.commands encodeWaitForEvent:event value:1];
        increment(second);
        second.finish();
      });
  all["wait in an earlier command buffer"] =
      onTwoQueues([](Rig& first, Rig& second, id<MTLSharedEvent> event, bool faulty) {
        increment(first);
        [first.commands encodeSignalEvent:event value:1];
        first.commit();
        [second.commands encodeWaitForEvent:event value:1];
        if (faulty) second.commit();
        increment(second);
        second.finish();
      });
  all["commit before the wait"] =
      onTwoQueues([](Rig& first, Rig& second, id<MTLSharedEvent>, bool faulty) {
        increment(first);
        increment(second);
        id<MTLCommandBuffer> producer = first.commit();
        if (!faulty) await(producer);
        id<MTLCommandBuffer> consumer = second.commit();
        await(producer);
        await(consumer);
      });
  all["overlapping ranges"] =
      onTwoQueues([](Rig& first, Rig& second, id<MTLSharedEvent>, bool faulty) {
        increment(first);
        increment(first);
        id<MTLCommandBuffer> other = first.commit();
        second.blit(faulty ? 508 : 512, 1024, 16);
        await(other);
      });
  all["untracked encoders"] = untracked([](Rig& rig, bool faulty) {
    id<MTLSharedEvent> event = rig.makeEvent();
    increment(rig);
    [rig.commands encodeSignalEvent:event value:1];
    if (!faulty) [rig.commands encodeWaitForEvent:event value:1];
    increment(rig);
    rig.finish();
  });
  // The dispatches of one serial encoder are in order, tracked or not.
  all["untracked command buffers"] = untracked([](Rig& rig, bool faulty) {
    rig.begin();
    rig.dispatch();
    if (faulty) {
      rig.commit();
      rig.begin();
    }
    rig.run();
  });

  all["no signal"] = [](Rig& rig, bool faulty) {
    id<MTLSharedEvent> event = rig.makeEvent();
    event.signaledValue = faulty ? 1 : 2;
    [rig.commands encodeWaitForEvent:event value:2];
    rig.finish();
  };
  all["queues that wait for each other"] =
      onTwoQueues([](Rig& first, Rig& second, id<MTLSharedEvent> event, bool faulty) {
        if (faulty) [first.commands encodeWaitForEvent:event value:2];
        [first.commands encodeSignalEvent:event value:1];
        id<MTLCommandBuffer> other = first.commit();
        [second.commands encodeWaitForEvent:event value:1];
        [second.commands encodeSignalEvent:event value:2];
        id<MTLCommandBuffer> own = second.commit();
        [other waitUntilCompleted];
        await(own);
      });
  all["falling event"] = [](Rig& rig, bool /*faulty*/) {
    id<MTLSharedEvent> event = rig.makeEvent();
    [rig.commands encodeSignalEvent:event value:2];
    [rig.commands encodeSignalEvent:event value:1];
    rig.finish();
    rig.words()[0] = event.signaledValue;
  };
  all["event in an encoder"] = [](Rig& rig, bool faulty) {
    rig.begin();
    if (!faulty) rig.end();
    [rig.commands encodeSignalEvent:rig.makeEvent() value:1];
    rig.finish();
  };

  // Another thread writes the first word, and only then lets the work go on.
  all["signal from the host"] = [](Rig& rig, bool /*faulty*/) {
    id<MTLSharedEvent> event = rig.makeEvent();
    [rig.commands encodeWaitForEvent:event value:1];
    increment(rig);
    [rig.commands encodeSignalEvent:event value:7];
    uint32_t* words = rig.words();
    const std::jthread writer([=] {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      words[0] = 100;
      event.signaledValue = 1;
    });
    rig.finish();
    words[1] = event.signaledValue;
  };
}
