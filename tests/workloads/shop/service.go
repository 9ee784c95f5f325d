//go:build ignore

// service PORT JOB: an HTTP server. `GET /MS` does the job for so long.
package main

import (
	"bytes"
	"fmt"
	"log"
	"net/http"
	"os"
	"strconv"
	"sync"
	"syscall"
	"time"
)

var checksum uint64

//go:noinline
func rankProducts(length time.Duration) {
	for start := time.Now(); time.Since(start) < length; {
		for i := range 100000 {
			checksum = checksum*31 + uint64(i)
		}
	}
}

//go:noinline
func lockCatalog(length time.Duration) {
	file, err := os.Create("catalog" + os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	defer file.Close()
	for syscall.Flock(int(file.Fd()), syscall.LOCK_EX) == syscall.EINTR {
	}
	time.Sleep(length)
}

var (
	stock    sync.Mutex
	orders   = make(chan time.Duration, 2)
	receipts [][]byte
	kept     int
	strays   []time.Time
)

func reserveStock(length time.Duration) {
	stock.Lock()
	defer stock.Unlock()
	time.Sleep(length)
}

func enqueueOrder(length time.Duration) {
	select {
	case orders <- length:
	case <-time.After(time.Minute):
	}
}

func shipOrders() {
	for length := range orders {
		time.Sleep(length)
	}
}

func fetchRates(length time.Duration) {
	if answer, err := http.Get(fmt.Sprint("http://127.0.0.1:8000/", length.Milliseconds())); err == nil {
		answer.Body.Close()
	}
}

func awaitPayment(paid chan bool) {
	<-paid
}

// A long job is never paid for. It prints the seconds that all of those have waited.
func startPayment(length time.Duration) {
	paid := make(chan bool)
	go awaitPayment(paid)
	if length < 10*time.Millisecond {
		close(paid)
		return
	}
	var waited time.Duration
	strays = append(strays, time.Now())
	for _, since := range strays {
		waited += time.Since(since)
	}
	fmt.Println(waited.Seconds())
}

// A long job keeps 2 KiB for each millisecond, and prints all that is kept.
func keepReceipt(length time.Duration) {
	if receipt := bytes.Repeat([]byte("x"), int(length.Milliseconds())<<11); length >= 10*time.Millisecond {
		receipts, kept = append(receipts, receipt), kept+len(receipt)
		fmt.Println(kept)
	}
}

func main() {
	go shipOrders()
	job := map[string]func(time.Duration){
		"hot": rankProducts, "flock": lockCatalog, "mutex": reserveStock, "backlog": enqueueOrder, "peer": fetchRates,
		"strays": startPayment, "leak": keepReceipt,
	}[os.Args[2]]
	log.Fatal(http.ListenAndServe("127.0.0.1:"+os.Args[1], http.HandlerFunc(func(_ http.ResponseWriter, request *http.Request) {
		ms, _ := strconv.Atoi(request.URL.Path[1:])
		job(time.Duration(ms) * time.Millisecond)
	})))
}
