// Command backends receives what the agent sends, with the backends' own code, and prints what it accepted.
//
// Usage:
//
//	backends collector CONFIG
//	backends pyroscope ADDRESS
//	backends faulty ADDRESS BACKEND-ADDRESS FAULT-FILE
//	backends validate SCHEMA YAML-FILE
//
// Each line of standard output is one JSON object, whose kind is "sample", "point", "request" or "totals".
package main

import (
	"encoding/json"
	"log"
	"net"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
)

type object = map[string]any

var output sync.Mutex

// profiles numbers those that were received.
var profiles atomic.Int64

func emit(line object) error {
	output.Lock()
	defer output.Unlock()
	return json.NewEncoder(os.Stdout).Encode(line)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// serve speaks HTTP/1 and, for gRPC, HTTP/2.
func serve(address string, handler http.Handler) {
	server := http.Server{Handler: handler, Protocols: new(http.Protocols)}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	listener := must(net.Listen("tcp", address))
	log.Print("ready")
	check(server.Serve(listener))
}

func main() {
	is := func(command string, arguments int) bool { return len(os.Args) == 2+arguments && os.Args[1] == command }
	switch {
	case is("collector", 1):
		runCollector(os.Args[2])
	case is("pyroscope", 1):
		runPyroscope(os.Args[2])
	case is("faulty", 3):
		serve(os.Args[2], faulty{backend: os.Args[3], faultFile: os.Args[4]})
	case is("validate", 2):
		validate(os.Args[2], os.Args[3])
	default:
		log.Fatal("usage: backends collector|pyroscope|faulty|validate ARGUMENT...")
	}
}
