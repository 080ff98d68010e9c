import jdk.jfr.Recording;

/** Keeps Flight Recorder searching for paths to roots, as {@code JFR.dump path-to-gc-roots=true} does once. */
final class Recorder {
    private static volatile Object[] sampled;

    private Recorder() {}

    static void start() {
        record();
        Service.start("recorder", () -> {
            while (true) {
                Thread.sleep(100);
                record();
            }
        });
    }

    /** The search runs when the recording stops, if an object that was sampled has survived a collection. */
    private static void record() {
        try (Recording recording = new Recording()) {
            recording.setToDisk(false);
            recording.enable("jdk.OldObjectSample").with("cutoff", "infinity");
            recording.start();
            sampled = new Object[] {new byte[300_000], new byte[300_000]};
            System.gc();
            recording.stop();
        }
    }
}
