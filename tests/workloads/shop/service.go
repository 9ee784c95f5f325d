//go:build ignore

// service PORT JOB: an HTTP server. `GET /MS` does the job for so long.
package main

import (
	"log"
	"net/http"
	"os"
	"strconv"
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

func main() {
	job := map[string]func(time.Duration){"hot": rankProducts, "flock": lockCatalog}[os.Args[2]]
	log.Fatal(http.ListenAndServe("127.0.0.1:"+os.Args[1], http.HandlerFunc(func(_ http.ResponseWriter, request *http.Request) {
		ms, _ := strconv.Atoi(request.URL.Path[1:])
		job(time.Duration(ms) * time.Millisecond)
	})))
}
