import java.util.*;
import java.util.concurrent.*;
import java.util.concurrent.locks.*;

/** Threads that are stuck in each way. With the argument `virtual`, virtual threads too. */
public class Hung {
    static final class Left {}

    static final class Right {}

    static final class Busy {}

    static final class Parcel {}

    static final Object CONSTANT = new Left();
    static final CountDownLatch NEVER = new CountDownLatch(1);
    static volatile boolean warm = true;
    static volatile long spins;

    interface Task { void run() throws Exception; }

    static Runnable of(Task task) {
        return () -> {
            try {
                task.run();
            } catch (Exception error) {
                throw new IllegalStateException(error);
            }
        };
    }

    /** Gives the thread once it is in `state` inside `method`. */
    static Thread await(Thread thread, Thread.State state, String method) throws Exception {
        while (thread.getState() != state || method != null && !Arrays.toString(thread.getStackTrace()).contains(method)) {
            Thread.sleep(2);
        }
        return thread;
    }

    static Thread start(String name, Task task) {
        Thread thread = new Thread(of(task), name);
        thread.setDaemon(true);
        thread.start();
        return thread;
    }

    static Thread virtual(String name, Task task) throws Exception {
        Thread thread = (Thread) Thread.class.getMethod("startVirtualThread", Runnable.class).invoke(null, of(task));
        thread.setName(name);
        return thread;
    }

    static void inner(Object lock, Parcel parcel) throws Exception {
        synchronized (lock) {
            if (!warm) NEVER.await();
            spins += parcel.hashCode();
        }
    }

    /** It is compiled before it blocks, with `inner` inlined. */
    static void compiled(Object one, Object other, Parcel parcel) throws Exception {
        synchronized (one) {
            inner(other, parcel);
        }
    }

    static void gate(CountDownLatch latch) throws Exception { latch.await(); }

    static void hot(Object lock, CountDownLatch latch) throws Exception {
        synchronized (lock) {
            gate(latch);
        }
    }

    static void hotConstant(CountDownLatch latch) throws Exception {
        synchronized (CONSTANT) {
            gate(latch);
        }
    }

    static class Base { int value() { return 1; } }

    static final class Late extends Base { @Override int value() { return 2; } }

    /** Loading `Late` deoptimises it while it waits. */
    static void doomed(Object lock, Base base, CountDownLatch latch) throws Exception {
        synchronized (lock) {
            gate(latch);
            spins += base.value();
        }
    }

    static void ping(int depth) throws Exception { if (depth == 0) NEVER.await(); else pong(depth - 1); }

    static void pong(int depth) throws Exception { ping(depth); }

    static synchronized void sleepInClass() throws Exception { Thread.sleep(Long.MAX_VALUE); }

    static void spin(Object lock) {
        synchronized (lock) {
            while (spins >= 0) spins = (spins + 1) & 0xffff;
        }
    }

    public static void main(String[] args) throws Exception {
        Object left = new Left(), right = new Right();
        CountDownLatch open = new CountDownLatch(0);
        for (int i = 0; i < 3000; i++) {
            compiled(left, right, new Parcel());
            hot(left, open);
            hotConstant(open);
            doomed(left, new Base(), open);
        }
        warm = false;
        spins = 0;
        Thread.State waiting = Thread.State.WAITING, blocked = Thread.State.BLOCKED;
        await(start("inlined", () -> compiled(new Left(), new Right(), new Parcel())), waiting, "inner");
        await(start("hot holder", () -> hot(left, NEVER)), waiting, "gate");
        await(start("hot contender", () -> hot(left, NEVER)), blocked, "hot");
        await(start("constant", () -> hotConstant(NEVER)), waiting, "gate");
        await(start("deoptimised", () -> doomed(new Right(), new Base(), NEVER)), waiting, "gate");
        Class.forName("Hung$Late").getDeclaredConstructor().newInstance();

        // One deadlock of monitors, and one of a monitor and a lock.
        Object a = new Left(), b = new Right(), c = new Left();
        ReentrantLock lock = new ReentrantLock(), abandoned = new ReentrantLock();
        CountDownLatch all = new CountDownLatch(4);
        Task meet = () -> {
            all.countDown();
            all.await();
        };
        Thread[] stuck = {
            start("a thread with a name of more than fifteen letters 1", () -> { synchronized (a) { meet.run(); synchronized (b) { spins++; } } }),
            start("a thread with a name of more than fifteen letters 2", () -> { synchronized (b) { meet.run(); synchronized (a) { spins++; } } }),
            start("lock then monitor", () -> { lock.lock(); meet.run(); synchronized (c) { spins++; } }),
            start("monitor then lock", () -> { synchronized (c) { meet.run(); lock.lock(); } }),
        };
        for (int i = 0; i < 3; i++) await(stuck[i], blocked, null);
        await(stuck[3], waiting, "ReentrantLock");

        start("careless", abandoned::lock).join();
        await(start("abandoned", abandoned::lock), waiting, null);
        Object signal = new Right();
        await(start("notified never", () -> { synchronized (signal) { signal.wait(); } }), waiting, null);
        await(start("sleeper", Hung::sleepInClass), Thread.State.TIMED_WAITING, null);
        ReentrantReadWriteLock shared = new ReentrantReadWriteLock();
        await(start("writer", () -> { shared.writeLock().lock(); new LinkedBlockingQueue<>().take(); }), waiting, "take");
        await(start("reader", () -> shared.readLock().lock()), waiting, null);
        for (int i = 0; i < 5; i++) await(start("deep " + i, () -> ping(300)), waiting, null);

        if (args[0].equals("virtual")) {
            ReentrantLock one = new ReentrantLock(), other = new ReentrantLock();
            CountDownLatch both = new CountDownLatch(2);
            Thread first = virtual("virtual 1", () -> { one.lock(); both.countDown(); both.await(); other.lock(); });
            Thread second = virtual("virtual 2", () -> { other.lock(); both.countDown(); both.await(); one.lock(); });
            await(first, waiting, "ReentrantLock");
            await(second, waiting, "ReentrantLock");
            Object monitor = new Busy(), notice = new Parcel();
            await(virtual("virtual holder", () -> { Thread.sleep(1); hot(monitor, NEVER); }), waiting, "gate");
            await(virtual("virtual contender", () -> hot(monitor, NEVER)), blocked, "hot");
            await(virtual("virtual notified never", () -> { synchronized (notice) { notice.wait(); } }), waiting, "wait");
            await(virtual("virtual deep", () -> ping(50)), waiting, null);
            System.gc();
            await(virtual("virtual young", () -> ping(3)), waiting, null);
            for (Thread thread : Arrays.asList(first, second)) System.out.println(thread.getName() + " " + Arrays.toString(thread.getStackTrace()));
        } else if (args[0].equals("spin")) {
            Object busy = new Busy();
            await(start("spinner", () -> spin(busy)), Thread.State.RUNNABLE, "spin");
            while (spins == 0) Thread.sleep(2);
        }
        System.out.println("ready");
        System.in.read();
    }
}
