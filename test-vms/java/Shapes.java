import java.io.BufferedReader;
import java.io.InputStream;
import java.io.InputStreamReader;
import java.lang.invoke.MethodHandles;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.SplittableRandom;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;

/**
 * {@code java Shapes SHAPE OBJECTS} keeps about that many objects in {@code Shapes.root}, prints {@code ready}, and
 * answers each line of its input with one line. The shapes are the cases of {@link #build}, at about 35 bytes an object.
 *
 * <p>{@code pause} gives the longest gap in a 1 ms heartbeat since it was last asked, and {@code full} the length of a
 * full collection, both in nanoseconds. {@code idle}, {@code paced} and {@code flat} set how hard a worker updates the
 * accounts of the shape {@code mixed}, and {@code work} gives the batches that it has done.
 */
public final class Shapes {
    static final class Account {
        long id;
        String name;
        List<Integer> scores = new ArrayList<>(2);
        byte[] photo;
    }

    static final class Link {
        Link next;
        long value;
    }

    static final class Knot {
        Object left;
        Object right;
    }

    static class Cloner implements Cloneable {
        Object copy() throws CloneNotSupportedException {
            return clone();
        }
    }

    /** The pattern of the classes that the shape {@code classes} defines. */
    static final class Kind extends Cloner {
        long value;
    }

    static Object root;

    private static final AtomicLong LONGEST = new AtomicLong();

    private static final AtomicLong BATCHES = new AtomicLong();

    private static volatile String pace = "idle";
    private static volatile Object garbage;
    private static Thread worker;

    private Shapes() {}

    public static void main(String[] args) throws Exception {
        root = build(args[0], Integer.parseInt(args[1]));
        Thread heart = new Thread(Shapes::beat, "heartbeat");
        heart.setDaemon(true);
        heart.start();
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        System.out.println("ready");
        for (String command = input.readLine(); command != null; command = input.readLine()) {
            System.out.println(switch (command.trim()) {
                case "pause" -> longestPause();
                case "full" -> timeFullCollection();
                case "idle", "paced", "flat" -> setPace(command.trim());
                case "work" -> BATCHES.get();
                default -> throw new IllegalArgumentException(command);
            });
        }
    }

    private static Object build(String shape, int objects) throws Exception {
        return switch (shape) {
            case "mixed" -> mixed(objects);
            case "list" -> list(objects);
            case "wide" -> wide(objects);
            case "tangle" -> tangle(objects);
            case "classes" -> classes(objects);
            case "threads" -> threads(objects);
            case "javac" -> Javac.analysis();
            default -> throw new IllegalArgumentException(shape);
        };
    }

    /** Maps from strings to accounts, each of which is eight objects with its entry. */
    private static Object mixed(int objects) {
        List<Map<String, Account>> maps = new ArrayList<>();
        SplittableRandom random = new SplittableRandom(1);
        for (int i = 0; i < objects / 8; i++) {
            if (i % 10_000 == 0) {
                maps.add(new HashMap<>(Math.min(16_384, objects / 4)));
            }
            Account account = new Account();
            account.id = i;
            account.name = Long.toString(1_000_000L * i + 7);
            account.scores.add(1000 + i);
            account.photo = new byte[random.nextInt(100)];
            maps.get(maps.size() - 1).put(account.name, account);
        }
        return maps;
    }

    private static Object list(int objects) {
        Link head = null;
        for (int i = 0; i < objects; i++) {
            Link link = new Link();
            link.next = head;
            link.value = i;
            head = link;
        }
        return head;
    }

    /** One array that holds all the others. */
    private static Object wide(int objects) {
        Link[] links = new Link[objects];
        for (int i = 0; i < objects; i++) {
            links[i] = new Link();
            links[i].value = i;
        }
        return links;
    }

    /** Objects of random kinds and sizes that point at random ones, so that nothing about the heap can be predicted. */
    private static Object tangle(int objects) {
        Object[] all = new Object[objects];
        SplittableRandom random = new SplittableRandom(1);
        for (int i = 0; i < objects; i++) {
            Object earlier = i == 0 ? null : all[random.nextInt(i)];
            all[i] = switch (random.nextInt(4)) {
                case 0 -> new byte[random.nextInt(48)];
                case 1 -> new Object[] {earlier, null, null};
                case 2 -> new Link();
                default -> {
                    Knot knot = new Knot();
                    knot.left = earlier;
                    knot.right = all[i / 2];
                    yield knot;
                }
            };
        }
        return all;
    }

    /** Instances of up to 50,000 classes. */
    private static Object classes(int objects) throws Exception {
        byte[] pattern;
        try (InputStream file = Shapes.class.getResourceAsStream("Shapes$Kind.class")) {
            pattern = file.readAllBytes();
        }
        Object[][] kinds = new Object[Math.min(50_000, objects / 4 + 1)][];
        for (int i = 0; i < kinds.length; i++) {
            Class<?> kind = MethodHandles.lookup().defineHiddenClass(pattern, true).lookupClass();
            Cloner first = (Cloner) kind.getDeclaredConstructor().newInstance();
            kinds[i] = new Object[Math.max(1, objects / kinds.length - 2)];
            for (int j = 0; j < kinds[i].length; j++) {
                kinds[i][j] = first.copy();
            }
        }
        return kinds;
    }

    /** 1,000 parked threads, each 30 calls deep, whose stacks alone hold the objects. */
    private static Object threads(int objects) throws InterruptedException {
        CountDownLatch parked = new CountDownLatch(1000);
        for (int i = 0; i < 1000; i++) {
            Shop.start(() -> descend(30, mixed(objects / 1000), parked));
        }
        parked.await();
        return parked;
    }

    private static int descend(int depth, Object held, CountDownLatch parked) {
        if (depth > 0) {
            return descend(depth - 1, List.of(held), parked) + held.hashCode();
        }
        parked.countDown();
        while (true) {
            LockSupport.park();
        }
    }

    private static long setPace(String wanted) {
        pace = wanted;
        if (worker == null) {
            worker = new Thread(Shapes::work, "worker");
            worker.setDaemon(true);
            worker.start();
        }
        return BATCHES.get();
    }

    /** A batch writes to 15 old objects and allocates 60 KB. When paced, there is one in a millisecond. */
    private static void work() {
        List<?> maps = (List<?>) root;
        SplittableRandom random = new SplittableRandom(2);
        while (true) {
            if (!pace.equals("flat")) {
                LockSupport.parkNanos(1_000_000);
            }
            for (int write = 0; write < 15 && !pace.equals("idle"); write++) {
                int i = random.nextInt((maps.size() - 1) * 10_000);
                ((Account) ((Map<?, ?>) maps.get(i / 10_000)).get(Long.toString(1_000_000L * i + 7))).id++;
                for (int part = 0; part < 32; part++) {
                    garbage = new byte[112];
                }
            }
            BATCHES.incrementAndGet();
        }
    }

    private static void beat() {
        for (long last = System.nanoTime(); ; ) {
            LockSupport.parkNanos(1_000_000);
            long now = System.nanoTime();
            LONGEST.accumulateAndGet(now - last, Math::max);
            last = now;
        }
    }

    private static long longestPause() throws InterruptedException {
        // The beat that ends a pause may not have been counted yet.
        Thread.sleep(5);
        return LONGEST.getAndSet(0);
    }

    private static long timeFullCollection() {
        long start = System.nanoTime();
        System.gc();
        return System.nanoTime() - start;
    }
}
