package shop;

import java.util.ArrayList;
import java.util.List;

/** The healthy work: short-lived garbage, and a bounded cache whose entries live long enough to be promoted. */
final class Page {
    private static final Page[] RECENT = new Page[256];
    private static int next;

    private final List<String> lines = new ArrayList<>();

    static String render(int count) {
        Page page = new Page();
        String text = "";
        for (int i = 0; i < count; i++) {
            String line = "<li>product " + i + "</li>";
            text = text.concat(line);
            if (i % 4 == 0) {
                page.lines.add(line);
            }
        }
        synchronized (RECENT) {
            RECENT[next++ & 255] = page;
        }
        return text;
    }
}
