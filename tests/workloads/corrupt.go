//go:build ignore

// corrupt: makes the runtime's lists of goroutines and of heap records lie. Only an old linker allows that.
package main

import (
	"fmt"
	"math/rand"
	"os"
	"runtime/debug"
	"runtime/pprof"
	"syscall"
	"time"
	"unsafe"
)

const (
	claimed = 1 << 26
	forged  = 1 << 14
)

type words [64]uintptr

//go:linkname allglen runtime.allglen
var allglen uintptr

//go:linkname allgptr runtime.allgptr
var allgptr *[claimed]*words

//go:linkname mbuckets runtime.mbuckets
var mbuckets *words

var (
	fakes [forged]words
	sink  []byte
)

//go:noinline
func park() { select {} }

func main() {
	if len(os.Args) > 1 {
		// It keeps the linker from turning the heap profile off.
		_ = pprof.WriteHeapProfile(os.Stdout)
	}
	debug.SetGCPercent(-1)
	sink = make([]byte, 16<<20)
	go park()
	time.Sleep(100 * time.Millisecond)
	model := *allgptr[allglen-1]
	room, _ := syscall.Mmap(-1, 0, 8*claimed, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
	list := (*[claimed]*words)(unsafe.Pointer(&room[0]))
	for i := 0; i < 1<<21; i++ {
		list[i] = &fakes[i%forged]
	}
	allgptr, allglen = list, claimed
	// The newest record leads to itself.
	mbuckets[1] = uintptr(unsafe.Pointer(mbuckets))
	fmt.Println("ready")
	for {
		// Each is a parked goroutine with two wrong words: random, a little off, or another field's.
		for i := range fakes {
			fakes[i] = model
			for j := 0; j < 2; j++ {
				at := rand.Intn(len(model))
				wrong := [...]uintptr{uintptr(rand.Uint64()), model[at] + uintptr(rand.Intn(64)), model[rand.Intn(len(model))]}
				fakes[i][at] = wrong[rand.Intn(len(wrong))]
			}
		}
		time.Sleep(50 * time.Millisecond)
	}
}
