// Split ROUNDS THREAD...: each thread in turn spends 70% of its time under Heavy and 30% under Light, and reaches them in
// the way that its name says.
using System;
using System.Collections.Generic;
using System.Linq;
using System.Runtime.CompilerServices;
using System.Runtime.InteropServices;
using System.Threading;
using System.Threading.Tasks;

namespace Shop;

static unsafe class Native
{
    [DllImport("libc")]
    public static extern void qsort(int* items, nuint count, nuint size, delegate* unmanaged<int*, int*, int> compare);

    [UnmanagedCallersOnly]
    static int Compare(int* first, int* second)
    {
        Split.Work();
        return *first - *second;
    }

    [MethodImpl(MethodImplOptions.NoInlining)]
    public static void Sort()
    {
        int* items = stackalloc int[] { 2, 1 };
        qsort(items, 2, sizeof(int), &Compare);
    }
}

static class Split
{
    const MethodImplOptions Apart = MethodImplOptions.NoInlining;
    static int rounds;
    static ulong sink;

    [MethodImpl(Apart)]
    static ulong Spin(int steps)
    {
        ulong value = 1;
        for (int step = 0; step < steps; step++) value = value * 6364136223846793005 + (value >> 7); // in Spin
        return value;
    }

    [MethodImpl(Apart)]
    static ulong Heavy(int steps)
    {
        return Spin(7 * steps) + 1; // in Heavy
    }

    [MethodImpl(Apart)]
    static ulong Light(int steps)
    {
        return Spin(3 * steps) + 1; // in Light
    }

    // It is called once, so it leaves its first tier by on-stack replacement.
    [MethodImpl(Apart)]
    public static void Work()
    {
        var random = new Random(1);
        for (int round = 0; round < rounds; round++)
        {
            int steps = random.Next(2000, 6000);
            sink += Heavy(steps);
            sink += Light(steps);
        }
    }

    class Cart<TItem>
    {
        [MethodImpl(Apart)]
        public static async Task Checkout<TPrice>(Task paid)
        {
            await paid;
            Func<int, int> price = count =>
            {
                int Round()
                {
                    Work();
                    return count;
                }
                return Round() + 1;
            };
            sink += (ulong)Enumerable.Range(0, 1).Select(price).First();
        }
    }

    static IEnumerable<int> Orders()
    {
        try
        {
            throw new InvalidOperationException();
        }
        catch (InvalidOperationException)
        {
            Work();
        }
        yield return 1;
    }

    static void Run(string way)
    {
        var paid = new TaskCompletionSource();
        switch (way)
        {
            case "native":
                Native.Sort();
                break;
            case "async":
                _ = Cart<string>.Checkout<long>(paid.Task);
                paid.SetResult();
                break;
            case "catch":
                sink += (ulong)Orders().Sum();
                break;
            default:
                Work();
                break;
        }
    }

    static void Main(string[] arguments)
    {
        rounds = int.Parse(arguments[0]);
        foreach (string way in arguments[1..])
        {
            var thread = new Thread(() => Run(way)) { Name = way };
            thread.Start();
            thread.Join();
        }
    }
}
