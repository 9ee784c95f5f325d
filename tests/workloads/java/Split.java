/**
 * Split MILLISECONDS THREAD...: each thread in turn spends that much CPU time, 70% under `heavy` and 30% under `light`.
 * The thread `direct` gets there from Java, `jni` through C, and `virtual` is virtual. `napper` sleeps instead.
 */
public final class Split {
    private static final long MILLISECOND = 1_000_000;
    /** Of one turn through both. Under emulation it must be longer, as one call of `spin` overshoots more. */
    private static final long PERIOD = Long.getLong("period", 200) * MILLISECOND;
    private static volatile long sink;

    private Split() {}

    /** Calls `work`. */
    private static native void through(long milliseconds);

    /** The CPU time of the calling thread, or of its carrier. */
    private static native long time();

    private static long mix(long value, long rounds) {
        for (long round = 0; round < rounds; round++) value = value * 6364136223846793005L + (value >>> 29); // in mix
        return value;
    }

    private static long step(long value) {
        return mix(value, 5000); // in step
    }

    private static void spin(long until) {
        while (time() < until) {
            for (int turn = 0; turn < 40; turn++) sink = step(sink); // in spin
        }
    }

    private static void heavy(long until) {
        spin(until); // in heavy
    }

    private static void light(long until) {
        spin(until); // in light
    }

    private static void work(long milliseconds) {
        long start = time();
        for (long at = start; at < start + milliseconds * MILLISECOND; at += PERIOD) {
            // A virtual thread's frames go to the heap, and come back only as they are needed.
            Thread.yield();
            heavy(at + PERIOD * 7 / 10); // to heavy
            light(at + PERIOD); // to light
        }
    }

    private static void nap(long milliseconds) {
        try {
            Thread.sleep(milliseconds); // in nap
        } catch (InterruptedException interrupted) {
            throw new IllegalStateException(interrupted);
        }
    }

    private static Thread start(String name, long milliseconds) throws ReflectiveOperationException {
        Runnable direct = () -> work(milliseconds);
        if (name.equals("virtual")) {
            return (Thread) Thread.class.getMethod("startVirtualThread", Runnable.class).invoke(null, direct);
        }
        Runnable other = name.equals("jni") ? () -> through(milliseconds) : () -> nap(milliseconds);
        Thread thread = new Thread(name.equals("direct") ? direct : other, name);
        thread.start();
        return thread;
    }

    @SuppressWarnings("restricted")
    public static void main(String[] arguments) throws Exception {
        Linger linger = new Linger();
        System.load(new java.io.File("libthrough.so").getAbsolutePath());
        for (int at = 1; at < arguments.length; at++) {
            Thread thread = start(arguments[at], Long.parseLong(arguments[0]));
            while (thread.isAlive() && thread.getState() != Thread.State.TIMED_WAITING) thread.join(50);
            System.out.println("started " + arguments[at]);
            thread.join();
        }
        linger.awhile();
    }
}
