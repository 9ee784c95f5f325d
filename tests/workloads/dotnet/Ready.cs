// Ready MILLISECONDS: spins in a callback of F#'s library, which is ReadyToRun code with an embedded PDB. It first prints
// the file and line that the runtime itself gives that library's frame.
using System;
using System.Diagnostics;
using System.IO;
using Microsoft.FSharp.Core;

class Ready(long milliseconds) : FSharpFunc<char, char>
{
    public override char Invoke(char letter)
    {
        var caller = new StackFrame(1, needFileInfo: true);
        Console.WriteLine($"{Path.GetFileName(caller.GetFileName()!.Replace('\\', '/'))}:{caller.GetFileLineNumber()}");
        for (var clock = Stopwatch.StartNew(); clock.ElapsedMilliseconds < milliseconds;) { }
        return letter;
    }

    static void Main(string[] arguments) => StringModule.Map(new Ready(long.Parse(arguments[0])), "a");
}
