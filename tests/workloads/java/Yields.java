import java.lang.reflect.Method;

/**
 * Yields ROUNDS: virtual threads yield at the bottom of a deep stack, and then work. 70% of that is under `heavy` and
 * 30% under `light`. With 0 rounds, one sleeps in C instead, which holds on to its carrier.
 */
public final class Yields {
    private static volatile long sink;

    private Yields() {}

    private static native void doze();

    private static void burn(int steps) {
        long value = 1;
        for (int step = 0; step < steps; step++) value = value * 31 + (value >> 7) + step;
        sink = value;
    }

    private static void descend(int depth, int steps) {
        if (depth > 0) {
            descend(depth - 1, steps);
            return;
        }
        Thread.yield();
        if (steps > 0) burn(steps);
        else if (steps < 0) warmUp();
        else doze();
    }

    /** The agent begins to copy frames from the heap once a sample has shown that there are some. */
    private static void warmUp() {
        for (long end = System.nanoTime() + 200_000_000; System.nanoTime() < end;) sink++;
    }

    private static void heavy() {
        descend(40, 700_000);
    }

    private static void light() {
        descend(40, 300_000);
    }

    private static void handle(int rounds) {
        if (rounds == 0) descend(40, 0);
        for (int round = 0; round < rounds; round++) {
            heavy();
            light();
            // A chunk that has survived a collection is not written to again, so the next one links to it.
            if (round == rounds / 2) System.gc();
        }
    }

    @SuppressWarnings("restricted")
    public static void main(String[] arguments) throws Exception {
        Linger linger = new Linger();
        System.load(new java.io.File("libthrough.so").getAbsolutePath());
        int rounds = Integer.parseInt(arguments[0]);
        Runnable work = () -> handle(rounds);
        Method start = Thread.class.getMethod("startVirtualThread", Runnable.class);
        if (rounds > 0) {
            ((Thread) start.invoke(null, (Runnable) () -> descend(40, -1))).join();
            Thread.sleep(700);
        }
        Thread[] threads = new Thread[rounds == 0 ? 1 : 4];
        for (int nth = 0; nth < threads.length; nth++) threads[nth] = (Thread) start.invoke(null, work);
        for (Thread thread : threads) thread.join();
        linger.awhile();
    }
}
