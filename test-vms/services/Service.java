import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.management.GarbageCollectorMXBean;
import java.lang.management.ManagementFactory;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.atomic.AtomicLong;

/** A server on loopback with its own clients, driven by lines on standard input. README.md lists the commands. */
abstract class Service {
    /** One connection to the server. */
    interface Client {
        /** Makes an ordinary request, which leaks nothing, and checks the answer. */
        void request(long number) throws Exception;

        /** Makes the server keep {@code count} more items in the way that {@code leak} names. */
        void plant(String leak, int count) throws Exception;

        void close() throws Exception;
    }

    interface Work {
        void run() throws Exception;
    }

    /** The size of the array in each leaked item. */
    static final int PAYLOAD = 4000;

    private final List<Thread> clients = new ArrayList<>();
    private final AtomicLong served = new AtomicLong();
    private volatile boolean loaded;

    abstract Client connect() throws Exception;

    /** The server's own count of its native memory. */
    String books() {
        return "";
    }

    /** Answers commands until the input ends. */
    final void serve(int port) throws Exception {
        Client first = connect();
        first.request(0);
        first.close();
        System.out.println("ready " + port);
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            System.out.println("answer " + obey(line.split(" ")));
        }
        Runtime.getRuntime().halt(0);
    }

    private Object obey(String[] words) throws Exception {
        switch (words[0]) {
            case "plant":
                Client client = connect();
                client.plant(words[1], Integer.parseInt(words[2]));
                client.close();
                return "ok";
            case "load":
                load(Integer.parseInt(words[1]), Integer.parseInt(words[2]));
                return "ok";
            case "calm":
                loaded = false;
                for (Thread thread : clients) {
                    thread.join();
                }
                clients.clear();
                return "ok";
            case "served":
                return served.get();
            case "gc":
                System.gc();
                return "ok";
            case "collections":
                long count = 0;
                for (GarbageCollectorMXBean collector : ManagementFactory.getGarbageCollectorMXBeans()) {
                    count += collector.getCollectionCount();
                }
                return count;
            case "books":
                return books();
            case "record":
                Recorder.start();
                return "ok";
            default:
                throw new IllegalArgumentException(words[0]);
        }
    }

    private void load(int threads, int pauseMillis) {
        loaded = true;
        for (int i = 0; i < threads; i++) {
            clients.add(start("client-" + i, () -> {
                Client client = connect();
                while (loaded) {
                    client.request(served.incrementAndGet());
                    Thread.sleep(pauseMillis);
                }
                client.close();
            }));
        }
    }

    /** Runs {@code work} on a new thread. */
    static Thread start(String name, Work work) {
        Thread thread = new Thread(() -> orExit(work), name);
        thread.setDaemon(true);
        thread.start();
        return thread;
    }

    /** A failure ends the process, so that no test passes on a broken service. */
    static void orExit(Work work) {
        try {
            work.run();
        } catch (Exception | LinkageError failure) {
            failure.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
    }
}
