// Churn ROUNDS [calm]: runs code that is freed at once, so that other code takes its place, beside some that stays.
//
// `Even` calls only code whose name has "even" in it, and `Odd` only code with "odd". So a stale name shows as a mismatch.
using System;
using System.IO;
using System.Reflection;
using System.Reflection.Emit;
using System.Runtime.CompilerServices;
using System.Runtime.Loader;

namespace Shop;

static class Churn
{
    const MethodImplOptions Apart = MethodImplOptions.NoInlining;
    static readonly byte[] Image = File.ReadAllBytes(typeof(Churn).Assembly.Location);

    [MethodImpl(Apart)]
    public static long even_plugin(long rounds)
    {
        long value = 1;
        for (; rounds > 0; rounds--) value = value * 31 + rounds;
        return value;
    }

    [MethodImpl(Apart)]
    public static long odd_plugin(long rounds)
    {
        long value = 1;
        for (; rounds > 0; rounds--) value = value * 33 + rounds;
        return value;
    }

    static void Emit(ILGenerator code)
    {
        Label again = code.DefineLabel();
        code.MarkLabel(again);
        code.Emit(OpCodes.Ldarg_0);
        code.Emit(OpCodes.Ldc_I8, 1L);
        code.Emit(OpCodes.Sub);
        code.Emit(OpCodes.Dup);
        code.Emit(OpCodes.Starg_S, (byte)0);
        code.Emit(OpCodes.Brtrue, again);
        code.Emit(OpCodes.Ldarg_0);
        code.Emit(OpCodes.Ret);
    }

    static Func<long, long> Dynamic(string name)
    {
        var method = new DynamicMethod(name, typeof(long), [typeof(long)]);
        Emit(method.GetILGenerator());
        return method.CreateDelegate<Func<long, long>>();
    }

    static Func<long, long> Emitted(string name)
    {
        var assembly = AssemblyBuilder.DefineDynamicAssembly(new AssemblyName("Proxies"), AssemblyBuilderAccess.Run);
        TypeBuilder type = assembly.DefineDynamicModule("Proxies").DefineType("Proxy");
        Emit(type.DefineMethod(name, MethodAttributes.Public | MethodAttributes.Static, typeof(long), [typeof(long)]).GetILGenerator());
        return type.CreateType().GetMethod(name)!.CreateDelegate<Func<long, long>>();
    }

    // With `unload`, the assembly goes once the delegate has.
    static Func<long, long> Plugin(string name, bool unload)
    {
        var context = new AssemblyLoadContext(name, isCollectible: true);
        Type type = context.LoadFromStream(new MemoryStream(Image)).GetType(typeof(Churn).FullName!)!;
        var plugin = type.GetMethod(name)!.CreateDelegate<Func<long, long>>();
        if (unload) context.Unload();
        return plugin;
    }

    [MethodImpl(Apart)]
    static long Even(Func<long, long> work) => work(2_000_000) + 1;

    [MethodImpl(Apart)]
    static long Odd(Func<long, long> work) => work(2_000_000) + 2;

    [MethodImpl(Apart)]
    static long Lasting(Func<long, long> work) => work(2_000_000) + 3;

    [MethodImpl(Apart)]
    static void Round(Random random, int number)
    {
        bool isEven = random.Next(2) == 0;
        string parity = isEven ? "even" : "odd";
        // Some names come again and again, and some never do.
        var work = (number % 3) switch
        {
            0 => Plugin($"{parity}_plugin", unload: true),
            1 => Dynamic($"{parity}_method"),
            _ => Dynamic($"{parity}_{number}"),
        };
        _ = isEven ? Even(work) : Odd(work);
    }

    static void Main(string[] arguments)
    {
        var random = new Random(1);
        Func<long, long>[] lasting = [Dynamic("lasting_method"), Plugin("even_plugin", unload: false), Emitted("Invoke")];
        for (int number = 0; number < int.Parse(arguments[0]); number++)
        {
            Lasting(lasting[number % lasting.Length]);
            if (arguments[^1] == "calm") continue;
            Round(random, number);
            GC.Collect();
            GC.WaitForPendingFinalizers();
        }
    }
}
