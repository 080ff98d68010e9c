package shop;

import java.util.ArrayList;
import java.util.List;

/** A thread local that is never cleared, on the pool's threads. */
final class Audit {
    static final class Entry extends Item {}

    static final ThreadLocal<List<Entry>> TRAIL = ThreadLocal.withInitial(ArrayList::new);

    private Audit() {}

    static void note() {
        TRAIL.get().add(new Entry());
    }
}
