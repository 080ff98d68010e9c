import java.lang.ref.Reference;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CountDownLatch;

/** No server: a loop that gathers records in a local variable of the thread {@code batch}, which never returns. */
public final class BatchService extends Service implements Service.Client {
    static final class Record {
        final byte[] payload = new byte[PAYLOAD];
    }

    private static volatile Object sink;

    private BatchService() {}

    public static void main(String[] args) {
        orExit(() -> new BatchService().serve(0));
    }

    private static void fill(int count, CountDownLatch filled) throws InterruptedException {
        List<Record> records = new ArrayList<>();
        for (int i = 0; i < count; i++) {
            records.add(new Record());
        }
        filled.countDown();
        Thread.sleep(Long.MAX_VALUE);
        Reference.reachabilityFence(records);
    }

    @Override
    Client connect() {
        return this;
    }

    @Override
    public void request(long number) {
        sink = new byte[1 << 16];
    }

    @Override
    public void plant(String leak, int count) throws InterruptedException {
        CountDownLatch filled = new CountDownLatch(1);
        start("batch", () -> fill(count, filled));
        filled.await();
    }

    @Override
    public void close() {}
}
