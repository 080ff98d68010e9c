package shop;

import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;

/** An executor with an unbounded queue, whose only thread is stuck in its first task. */
final class Mailer {
    static final class Letter extends Item implements Runnable {
        @Override
        public void run() {
            hang();
        }
    }

    static final ExecutorService OUTBOX = Executors.newFixedThreadPool(1, work -> new Thread(work, "mailer"));

    private Mailer() {}

    static void send() {
        OUTBOX.execute(new Letter());
    }
}
