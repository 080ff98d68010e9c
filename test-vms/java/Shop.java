import java.io.BufferedReader;
import java.io.DataInputStream;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.lang.management.GarbageCollectorMXBean;
import java.lang.management.ManagementFactory;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CountDownLatch;

/**
 * {@code java Shop [ORDERS]} makes 1,000 orders or as many as asked, prints {@code ready}, and answers each line of its
 * input with one line: {@code ok}, unless {@link #obey} says otherwise. It ends with its input.
 */
public final class Shop {
    enum State { OPEN, PAID }

    static class Entry {
        long id;
    }

    static final class Customer {
        String name = "Ada";
    }

    static final class Order extends Entry {
        int quantity;
        double price;
        String item;
        Customer customer;
        State state = State.OPEN;
    }

    /** What {@code churn} allocates and forgets. */
    static final class Receipt {
        long total;
        Object detail;
    }

    static final class Parcel {
        Parcel next;
        long weight;
    }

    static Order[] orders;
    static Customer customer = new Customer();
    /** Arrays of a megabyte each, which G1 treats as humongous in a small heap. */
    static Object[] crates = {};
    static Parcel parcels;
    static volatile Object sink;

    private static final FileOutputStream OUT = new FileOutputStream(FileDescriptor.out);
    private static final List<Thread> CHURNERS = new ArrayList<>();
    private static final List<byte[]> BALLAST = new ArrayList<>();
    private static final Object[] ONE = new Object[1];
    private static GarbageCollectorMXBean[] collectors;
    private static volatile boolean churning;
    private static byte[] line;

    private Shop() {}

    public static void main(String[] args) throws Exception {
        Addresses.calibrate();
        orders = new Order[args.length > 0 ? Integer.parseInt(args[0]) : 1000];
        line = new byte[19 * (Math.min(orders.length, 1 << 20) + 64)];
        // Enough calls that the method handles have been specialised, which allocates.
        for (int i = 0; i < 300; i++) {
            Addresses.of(ONE, 0);
        }
        restock();
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        System.out.println("ready");
        for (String command = input.readLine(); command != null; command = input.readLine()) {
            String answer = obey(command.trim().split(" "));
            if (answer != null) {
                System.out.println(answer);
            }
        }
    }

    private static String obey(String[] words) throws Exception {
        int n = words.length > 1 && Character.isDigit(words[1].charAt(0)) ? Integer.parseInt(words[1]) : 1;
        switch (words[0]) {
            // The address of each order, or of each element of the static array named; 0x0 for null.
            case "addresses":
                return report(words.length > 1 ? (Object[]) root(words[1]) : orders);
            // The address of what a static field holds: `orders`, or `Class.field`.
            case "address":
                ONE[0] = root(words[1]);
                report(ONE);
                ONE[0] = null;
                return null;
            // The number of collections so far.
            case "collections":
                return Long.toString(collections());
            // Allocates garbage until N more collections have happened.
            case "young":
                for (long goal = collections() + n; collections() < goal; ) {
                    for (int i = 0; i < 16; i++) {
                        sink = new byte[4096];
                    }
                }
                break;
            case "full":
                for (int i = 0; i < n; i++) {
                    System.gc();
                }
                break;
            // `drop STEP [FIRST]` forgets every STEPth order.
            case "drop":
                for (int i = words.length > 2 ? Integer.parseInt(words[2]) : 0; i < orders.length; i += n) {
                    orders[i] = null;
                }
                break;
            // Makes new orders in place of the dropped ones.
            case "restock":
                restock();
                break;
            // Adds one to the quantity of order N.
            case "sell":
                orders[n].quantity++;
                break;
            // Takes the identity hash of every Nth order.
            case "hash":
                for (int i = 0; i < orders.length; i += n) {
                    System.identityHashCode(orders[i]);
                }
                break;
            // Keeps order N locked for good, and order N + 1 waited on, which inflates its monitor.
            case "lock":
                lock(orders[n], orders[n + 1]);
                break;
            // Replaces the crates by N new ones.
            case "crates":
                crates = new Object[n];
                for (int i = 0; i < n; i++) {
                    crates[i] = i % 2 == 0 ? new long[1 << 17] : new Object[1 << 18];
                }
                break;
            // Forgets the first half of the crates.
            case "discard":
                java.util.Arrays.fill(crates, 0, crates.length / 2, null);
                break;
            // Replaces the list of parcels by one of N.
            case "parcels":
                parcels = null;
                for (int i = 0; i < n; i++) {
                    addParcel();
                }
                break;
            // Adds live arrays, and collects, until N kilobytes of the heap are in use.
            case "ballast":
                Runtime runtime = Runtime.getRuntime();
                for (System.gc(); runtime.totalMemory() - runtime.freeMemory() < n * 1024L; System.gc()) {
                    long lack = n * 1024L - (runtime.totalMemory() - runtime.freeMemory());
                    for (long added = 0; added < Math.min(lack, 2 << 20); added += 16384) {
                        BALLAST.add(new byte[16384]);
                    }
                }
                break;
            // Fills the heap with live objects until it runs out, and forgets them.
            case "overflow":
                overflow();
                break;
            // Starts N threads that allocate flat out, until `calm`.
            case "churn":
                churn(n);
                break;
            case "calm":
                churning = false;
                for (Thread thread : CHURNERS) {
                    thread.join();
                }
                CHURNERS.clear();
                break;
            // `call Class.method [WORD]` runs a static method of another class, and prints its result.
            case "call":
                String[] name = words[1].split("\\.");
                return String.valueOf(Class.forName(name[0]).getDeclaredMethod(name[1], String.class)
                        .invoke(null, words.length > 2 ? words[2] : ""));
            default:
                throw new IllegalArgumentException(words[0]);
        }
        return "ok";
    }

    private static Object root(String name) throws ReflectiveOperationException {
        int dot = name.indexOf('.');
        Class<?> holder = dot < 0 ? Shop.class : Class.forName(name.substring(0, dot));
        return holder.getDeclaredField(name.substring(dot + 1)).get(null);
    }

    /** Allocates nothing, so the addresses are still true when they are read. */
    private static String report(Object[] objects) throws IOException {
        int length = 0;
        for (int i = 0; i < objects.length; i++) {
            long address = Addresses.of(objects, i);
            if (i > 0) {
                line[length++] = ' ';
            }
            line[length++] = '0';
            line[length++] = 'x';
            for (int bit = (63 - Long.numberOfLeadingZeros(address | 1)) & ~3; bit >= 0; bit -= 4) {
                line[length++] = (byte) Character.forDigit((int) (address >>> bit) & 15, 16);
            }
        }
        line[length++] = '\n';
        OUT.write(line, 0, length);
        return null;
    }

    private static void restock() {
        for (int i = 0; i < orders.length; i++) {
            if (orders[i] == null) {
                Order order = new Order();
                order.id = i;
                order.quantity = i % 7 + 1;
                order.price = i + 0.5;
                order.item = i % 2 == 0 ? "tea" : "coffee";
                order.customer = customer;
                orders[i] = order;
            }
        }
    }

    private static long collections() {
        if (collectors == null) {
            collectors = ManagementFactory.getGarbageCollectorMXBeans().toArray(new GarbageCollectorMXBean[0]);
        }
        long count = 0;
        for (GarbageCollectorMXBean collector : collectors) {
            count += collector.getCollectionCount();
        }
        return count;
    }

    private static void addParcel() {
        Parcel parcel = new Parcel();
        parcel.next = parcels;
        parcels = parcel;
    }

    private static void overflow() {
        Object[] ballast = null;
        try {
            while (true) {
                ballast = new Object[] {ballast, new byte[8192]};
            }
        } catch (OutOfMemoryError full) {
            ballast = null;
        }
    }

    private static void lock(Order held, Order awaited) throws InterruptedException {
        CountDownLatch locked = new CountDownLatch(1);
        start(() -> {
            synchronized (held) {
                synchronized (awaited) {
                    locked.countDown();
                    try {
                        awaited.wait();
                    } catch (InterruptedException error) {
                        throw new IllegalStateException(error);
                    }
                }
            }
        });
        locked.await();
    }

    private static void churn(int threads) {
        churning = true;
        for (int i = 0; i < threads; i++) {
            CHURNERS.add(start(() -> {
                for (int round = 0; churning; round = (round + 1) & Integer.MAX_VALUE) {
                    Receipt receipt = new Receipt();
                    receipt.total = round;
                    // Now and then an array too large for what is left of the thread's buffer.
                    receipt.detail = round % 4096 == 0 ? new long[round / 4096 % 40 * 1000] : new Object[round % 9];
                    sink = receipt;
                }
            }));
        }
    }

    static byte[] classFile(String name) throws IOException {
        try (DataInputStream file = new DataInputStream(Shop.class.getResourceAsStream(name + ".class"))) {
            byte[] bytes = new byte[file.available()];
            file.readFully(bytes);
            return bytes;
        }
    }

    static Thread start(Runnable work) {
        Thread thread = new Thread(work);
        thread.setDaemon(true);
        thread.start();
        return thread;
    }
}
