import java.lang.management.ManagementFactory;
import java.lang.management.ThreadMXBean;
import java.util.Arrays;
import java.util.zip.CRC32;

/**
 * Stubs MILLISECONDS: for each of several intrinsics, a thread of its name spends that much CPU time in it. The loop
 * `NAME` calls `NAMEOuter`, which calls `NAMEInner`, and the compiler inlines both.
 */
public final class Stubs {
    private static final ThreadMXBean CLOCK = ManagementFactory.getThreadMXBean();
    private static final CRC32 SUM = new CRC32();
    private static byte[] source = new byte[16384];
    private static byte[] target = new byte[16384];
    private static String text = "a".repeat(4000) + "b";
    private static int length = 16000;
    private static double real;
    private static long sink;

    private Stubs() {}

    private static void copyInner() { System.arraycopy(source, 0, target, 0, length); }
    private static void copyOuter() { copyInner(); }
    private static void copy() { for (int turn = 0; turn < 100; turn++) copyOuter(); }

    private static double powInner(int turn) { return Math.pow(turn + 0.5, 1.7); }
    private static double powOuter(int turn) { return powInner(turn); }
    private static double logInner(int turn) { return Math.log(turn + 1.5); }
    private static void pow() { for (int turn = 0; turn < 100; turn++) real += powOuter(turn) + logInner(turn); }

    private static void crcInner() { SUM.update(source, 0, length); }
    private static void crcOuter() { crcInner(); }
    private static void crc() { for (int turn = 0; turn < 100; turn++) crcOuter(); }

    private static void equalInner() { sink += Arrays.mismatch(source, 0, length, target, 0, length); }
    private static void equalOuter() { equalInner(); }
    private static void equal() { for (int turn = 0; turn < 100; turn++) equalOuter(); }

    private static void findInner() { sink += text.indexOf("b"); }
    private static void findOuter() { findInner(); }
    private static void find() { for (int turn = 0; turn < 100; turn++) findOuter(); }

    private static void run(String name, long milliseconds, Runnable loop) throws InterruptedException {
        Thread thread = new Thread(() -> {
            while (CLOCK.getCurrentThreadCpuTime() < milliseconds * 1_000_000) {
                for (int turn = 0; turn < 20; turn++) loop.run();
            }
        }, name);
        thread.start();
        thread.join();
    }

    public static void main(String[] arguments) throws InterruptedException {
        Linger linger = new Linger();
        long milliseconds = Long.parseLong(arguments[0]);
        run("copy", milliseconds, Stubs::copy);
        run("pow", milliseconds, Stubs::pow);
        run("crc", milliseconds, Stubs::crc);
        run("equal", milliseconds, Stubs::equal);
        run("find", milliseconds, Stubs::find);
        linger.awhile();
    }
}
