//go:build ignore

// parked SECONDS JOB [GOROUTINES]: goroutines whose waits and memory are known, beside so many that are parked.
package main

import (
	"context"
	"fmt"
	"math/rand"
	"os"
	"runtime"
	"runtime/pprof"
	"strconv"
	"sync"
	"time"
)

var (
	stock  sync.Mutex
	never  = make(chan int)
	cache  [][]byte
	sink   []byte
	shared sync.Mutex
)

//go:noinline
func reserveStock() {
	stock.Lock()
	time.Sleep(20 * time.Millisecond)
	stock.Unlock()
}

//go:noinline
func park() { <-never }

//go:noinline
func offer(full chan int) {
	select {
	case full <- 1:
	case <-never:
	}
}

//go:noinline
func awaitEither(empty chan int) {
	select {
	case <-empty:
	case <-never:
	}
}

// The compiler inlines it.
func newEntry(size int) []byte { return make([]byte, size) }

//go:noinline
func fillCache(bytes int) {
	for ; bytes > 0; bytes -= 4096 {
		entry := newEntry(4096)
		entry[0] = 1
		cache = append(cache, entry)
	}
}

//go:noinline
func makeGarbage(bytes int) {
	for ; bytes > 0; bytes -= 1024 {
		sink = make([]byte, 1024)
	}
}

//go:noinline
func waits() {
	for i := 0; i < 8; i++ {
		go pprof.Do(context.Background(), pprof.Labels("span_id", "00000000000000a1"), func(context.Context) {
			for {
				reserveStock()
			}
		})
	}
	go offer(make(chan int))
	go awaitEither(make(chan int))
}

// Each family recurses by itself and ends in its own wait, so a mix of two stacks shows.
//
//go:noinline
func left(depth int) {
	if depth > 0 {
		left(depth - 1)
	} else {
		time.Sleep(time.Duration(rand.Intn(300)) * time.Microsecond)
	}
}

//go:noinline
func right(depth int) {
	if depth > 0 {
		right(depth - 1)
	} else {
		shared.Lock()
		runtime.Gosched()
		shared.Unlock()
	}
}

// Deep calls make stacks grow, and collections shrink them again.
//
//go:noinline
func wander(done chan bool) {
	for i := rand.Intn(20); i >= 0; i-- {
		[]func(int){left, right}[rand.Intn(2)](rand.Intn(1 << rand.Intn(9)))
	}
	done <- true
}

//go:noinline
func churn() {
	done := make(chan bool, 200)
	for i := 0; ; i++ {
		go wander(done)
		if i >= 200 {
			<-done
		}
		if i%500 == 0 {
			go runtime.GC()
		}
	}
}

//go:noinline
func spinInSpan(context.Context) {
	for {
	}
}

//go:noinline
func spinOutside() {
	for {
	}
}

func main() {
	seconds, _ := strconv.Atoi(os.Args[1])
	count, _ := strconv.Atoi(append(os.Args, "0")[3])
	for i := 0; i < count; i++ {
		go park()
	}
	switch os.Args[2] {
	case "waits":
		waits()
	case "churn":
		go churn()
	case "spin":
		go pprof.Do(context.Background(), pprof.Labels("span_id", "00000000000000b2"), spinInSpan)
		go spinOutside()
	case "heap":
		fillCache(100 << 20)
		makeGarbage(400 << 20)
		runtime.GC()
	case "leak":
		for {
			fillCache(1 << 20)
			makeGarbage(8 << 20)
			time.Sleep(250 * time.Millisecond)
		}
	case "dump":
		// It keeps the linker from turning the heap profile off.
		_ = pprof.WriteHeapProfile(os.Stdout)
	}
	fmt.Println("ready")
	time.Sleep(time.Duration(seconds) * time.Second)
}
