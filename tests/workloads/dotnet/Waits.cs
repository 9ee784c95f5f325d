// Waits MILLISECONDS [gc]: threads that are held up, each in a method named for the cause, beside others that have nothing to do.
using System;
using System.Collections.Concurrent;
using System.Runtime.CompilerServices;
using System.Threading;
using System.Threading.Tasks;

namespace Shop;

static class Waits
{
    const MethodImplOptions Apart = MethodImplOptions.NoInlining;
    static readonly object Stock = new();
    static readonly SemaphoreSlim Connections = new(1);
    static readonly BlockingCollection<int> Jobs = [];
    static object[] kept = new object[200_000];
    static int next;

    [MethodImpl(Apart)]
    static void Nap() => Thread.Sleep(20);

    [MethodImpl(Apart)]
    static void Reserve()
    {
        lock (Stock) Thread.Sleep(10);
        Thread.Sleep(1);
    }

    [MethodImpl(Apart)]
    static void Query()
    {
        Connections.Wait();
        Thread.Sleep(10);
        Connections.Release();
        Thread.Sleep(1);
    }

    [MethodImpl(Apart)]
    static void Fetch()
    {
        Task.Delay(20).Wait();
        next++;
    }

    [MethodImpl(Apart)]
    static void TakeJob() => next += Jobs.Take();

    [MethodImpl(Apart)]
    static void Allocate()
    {
        for (int at = 0; at < kept.Length; at++) kept[at] = new byte[40];
    }

    // It allocates nothing, so it stops for a collection only because the runtime stops it.
    [MethodImpl(Apart)]
    static void Count()
    {
        for (int at = 0; at < 100_000; at++) next += at;
        Thread.Sleep(1);
    }

    [MethodImpl(Apart)]
    static void Collect()
    {
        GC.Collect();
        Thread.Sleep(20);
    }

    static void Repeat(string name, int threads, Action action)
    {
        for (int made = 0; made < threads; made++)
        {
            new Thread(() => { while (true) action(); }) { Name = name, IsBackground = true }.Start();
        }
    }

    static void Main(string[] arguments)
    {
        if (arguments[^1] == "gc")
        {
            Repeat("allocate", 2, Allocate);
            Repeat("bystander", 1, Count);
            Repeat("collect", 1, Collect);
        }
        else
        {
            Repeat("nap", 1, Nap);
            Repeat("monitor", 4, Reserve);
            Repeat("semaphore", 4, Query);
            Repeat("jobs", 1, TakeJob);
            // A pool's job that blocks on another task.
            Task.Run(async () => { while (true) await Task.Run(Fetch); });
        }
        Console.WriteLine("started");
        Thread.Sleep(int.Parse(arguments[0]));
    }
}
