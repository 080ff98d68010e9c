import java.util.ArrayDeque;

/** Fills the young generation a few times with old objects pointing into it, collects in full, and ends. */
public final class Litter {
    private static final ArrayDeque<long[]> kept = new ArrayDeque<>();

    private Litter() {}

    public static void main(String[] args) {
        for (int n = 0; n < 12_000; n++) {
            kept.addLast(new long[100]);
            if (kept.size() > 500) {
                kept.removeFirst();
            }
        }
        System.gc();
    }
}
