package shop;

import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;

/** Listeners that never unsubscribe. */
final class Events {
    static final class Listener extends Item {}

    static final Events BUS = new Events();

    private final List<Listener> listeners = new CopyOnWriteArrayList<>();

    void subscribe() {
        listeners.add(new Listener());
    }
}
