import java.io.IOException;
import java.io.InputStream;
import java.lang.invoke.MethodHandles;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.locks.LockSupport;

/** Work for {@link Shop}'s {@code call} that keeps a concurrent collector busy, and leaves it dead objects with no class. */
final class Turnover {
    /** The pattern of the hidden classes. */
    static final class Passing {
        Object neighbour;
    }

    /** Only frames hold these. */
    static final class Local {
        final Local outer;

        Local(Local outer) {
            this.outer = outer;
        }
    }

    private static volatile boolean running;
    private static volatile long napNanos = 20_000_000;
    private static Thread worker;

    private Turnover() {}

    /** Defines and forgets classes, reads the orders, and collects, until {@link #stop}. */
    static String start(String unused) throws IOException {
        byte[] pattern;
        try (InputStream file = Turnover.class.getResourceAsStream("Turnover$Passing.class")) {
            pattern = file.readAllBytes();
        }
        running = true;
        worker = Shop.start(() -> {
            for (int round = 0; running; round++) {
                leaveInstances(pattern);
                for (int i = round % 7; i < Shop.orders.length; i += 7) {
                    Shop.sink = Shop.orders[i];
                }
                if (round % 16 == 0) {
                    System.gc();
                }
            }
        });
        return "ok";
    }

    static String stop(String unused) throws InterruptedException {
        running = false;
        worker.join();
        Shop.sink = null;
        return "ok";
    }

    /** Makes so many megabytes of garbage. */
    static String allocate(String megabytes) {
        for (long left = Long.parseLong(megabytes) << 12; left > 0; left--) {
            Shop.sink = new byte[240];
        }
        return "ok";
    }

    /** Starts a thread that wakes now and then, so many frames deep. The innermost locks a {@link Local}; others hold two. */
    static String descend(String depth) throws InterruptedException {
        CountDownLatch arrived = new CountDownLatch(1);
        Shop.start(() -> Shop.sink = hold(Integer.parseInt(depth), arrived)).setName("holder");
        arrived.await();
        return "ok";
    }

    /** Sets how long that thread sleeps. With 0 it is always running, and brings its own frames up to date. */
    static String nap(String nanos) {
        napNanos = Long.parseLong(nanos);
        return "ok";
    }

    private static Local hold(int depth, CountDownLatch arrived) {
        Local own = new Local(null);
        if (depth > 1) {
            return new Local(hold(depth - 1, arrived) == own ? null : own);
        }
        synchronized (own) {
            arrived.countDown();
            while (!Thread.interrupted()) {
                LockSupport.parkNanos(napNanos);
            }
        }
        return own;
    }

    private static void leaveInstances(byte[] pattern) {
        try {
            Class<?> passing = MethodHandles.lookup().defineHiddenClass(pattern, true).lookupClass();
            for (int i = 0; i < 8; i++) {
                Shop.sink = passing.getDeclaredConstructor().newInstance();
            }
        } catch (ReflectiveOperationException error) {
            throw new IllegalStateException(error);
        }
    }
}
