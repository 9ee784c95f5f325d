// As a startup hook, this keeps a process alive for a moment after its work is done.
using System;
using System.Threading;

static class StartupHook
{
    public static void Initialize() => AppDomain.CurrentDomain.ProcessExit += (_, _) => Thread.Sleep(500);
}
