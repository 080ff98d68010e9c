package shop;

import java.nio.ByteBuffer;
import java.util.concurrent.atomic.AtomicLong;

/** What each leak is made of. No two payloads are equal: each starts with its item's id. */
abstract class Item {
    private static final AtomicLong IDS = new AtomicLong();

    final long id = IDS.incrementAndGet();
    final byte[] payload = ByteBuffer.allocate(4000).putLong(id).array();

    /** Stands for a peer that never answers. */
    static void hang() {
        while (true) {
            java.util.concurrent.locks.LockSupport.park();
        }
    }
}
