package shop;

/** The first of these to be finalized blocks the finalizer thread, and the rest queue up behind it. */
final class Connection extends Item {
    @Override
    @SuppressWarnings({"deprecation", "removal"})
    protected void finalize() {
        hang();
    }
}
