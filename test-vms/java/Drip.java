import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;

/**
 * Makes 100 MB of garbage a second, fills a cache to its bound, and leaks. Its arguments are the bytes a minute that it
 * leaks on the heap and off it, and the seconds that the cache takes. Each line of input is a count of bytes to leak at once.
 */
public final class Drip {
    private static final int SIZE = 4096;
    private static final int CACHED = 1000;

    static final class Receipt {
        final long[] lines = new long[SIZE / 8];
    }

    static final List<Receipt> RECEIPTS = new ArrayList<>();
    static final List<ByteBuffer> FRAMES = new ArrayList<>();
    static final List<int[]> CACHE = new ArrayList<>();
    static final List<char[]> BULK = new ArrayList<>();
    /** Garbage that lives long enough for some to be promoted. */
    static final byte[][] RECENT = new byte[100][];

    private Drip() {}

    /** The clock says how much is due, so a thread that was kept waiting catches up. */
    private static void serve(double onHeap, double offHeap, double warmUp) throws InterruptedException {
        long start = System.nanoTime();
        for (long made = 0; ; Thread.sleep(5)) {
            double seconds = (System.nanoTime() - start) * 1e-9;
            while (RECEIPTS.size() < seconds / 60 * onHeap / SIZE) {
                RECEIPTS.add(new Receipt());
            }
            while (FRAMES.size() < seconds / 60 * offHeap / SIZE) {
                FRAMES.add(ByteBuffer.allocateDirect(SIZE));
            }
            while (CACHE.size() < CACHED * Math.min(1, seconds / warmUp)) {
                CACHE.add(new int[SIZE / 4]);
            }
            for (made = Math.max(made, (long) (seconds * 10_000) - 1000); made < seconds * 10_000; made++) {
                RECENT[(int) (made % RECENT.length)] = new byte[10_000];
            }
        }
    }

    public static void main(String[] arguments) throws Exception {
        Thread server = new Thread(() -> {
            try {
                serve(Double.parseDouble(arguments[0]), Double.parseDouble(arguments[1]), Double.parseDouble(arguments[2]));
            } catch (InterruptedException end) {
                Thread.currentThread().interrupt();
            }
        });
        server.setDaemon(true);
        server.start();
        while (RECENT[RECENT.length - 1] == null) {
            Thread.sleep(5);
        }
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        System.out.println("ready");
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            for (int left = Integer.parseInt(line); left > 0; left -= SIZE) {
                BULK.add(new char[SIZE / 2]);
            }
            System.out.println("ok");
        }
    }
}
