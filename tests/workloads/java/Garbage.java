/** Garbage SECONDS: for each, allocates 70,000 KiB of byte[] and 30,000 KiB of long[]. */
public class Garbage {
    static Object sink;

    static void heavy() {
        for (int i = 0; i < 700; i++) sink = new byte[1024 - 16];
    }

    static void light() {
        for (int i = 0; i < 300; i++) sink = new long[128 - 2];
    }

    public static void main(String[] arguments) throws InterruptedException {
        System.out.println("ready");
        // The probes are attached by then.
        Thread.sleep(2000);
        for (int round = 0; round < 100 * Integer.parseInt(arguments[0]); round++) {
            heavy();
            light();
            Thread.sleep(10);
        }
        // Names are read from the living process.
        Thread.sleep(500);
    }
}
