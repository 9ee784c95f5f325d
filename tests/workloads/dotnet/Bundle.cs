// Bundle NAME HOST FRAMEWORK: makes bundle/NAME of NAME.dll and the runtime, as `dotnet publish` makes a single file.
using System;
using System.IO;
using System.Runtime.InteropServices;
using Microsoft.NET.HostModel.AppHost;
using Microsoft.NET.HostModel.Bundle;

var (name, host, framework) = (args[0], args[1], args[2]);
var version = new Version(Path.GetFileName(framework));
HostWriter.CreateAppHost(host, name, $"{name}.dll");
File.WriteAllText("included.json", $$"""
    { "runtimeOptions": { "includedFrameworks": [{ "name": "Microsoft.NETCore.App", "version": "{{version}}" }] } }
    """);
string[] files = [name, $"{name}.dll", .. Directory.GetFiles(framework, "*.dll")];
FileSpec[] parts = Array.ConvertAll(files, file => new FileSpec(file, Path.GetFileName(file)));
var bundler = new Bundler(name, "bundle", BundleOptions.None, OSPlatform.Linux, RuntimeInformation.OSArchitecture, version);
bundler.GenerateBundle((FileSpec[])[.. parts, new("included.json", $"{name}.runtimeconfig.json")]);
File.Copy($"{name}.pdb", $"bundle/{name}.pdb");
