package main

import (
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

	"go.opentelemetry.io/collector/pdata/pmetric/pmetricotlp"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
)

// faulty stands before a backend, prints each request, and does to it what a file says:
//
//	hang, reset or partial
//	413 BYTES    refuses a larger body
//	429 SECONDS  with Retry-After
//	limit        as Pyroscope before 2.2 refuses for its rate: with 500, or without RetryInfo
//	another HTTP status
//
// With an empty file it passes the request on.
type faulty struct{ backend, faultFile string }

var grpcCodes = map[int]codes.Code{
	400: codes.InvalidArgument,
	401: codes.Unauthenticated,
	403: codes.PermissionDenied,
	404: codes.Unimplemented,
	413: codes.ResourceExhausted,
	429: codes.ResourceExhausted,
	500: codes.Internal,
	503: codes.Unavailable,
}

func isGRPC(request *http.Request) bool {
	return request.Header.Get("Content-Type") == "application/grpc"
}

// refuse repeats the client's credentials, as some gateways do.
func refuse(writer http.ResponseWriter, request *http.Request, code, seconds int) {
	words := fmt.Sprintf("injected fault %d for %s", code, request.Header.Get("Authorization"))
	if code == 413 {
		words = "received message larger than max"
	}
	refusal := status.New(grpcCodes[code], words)
	if code == 0 {
		code, words = 500, "push rate limit (4.0 MiB) exceeded while adding 9 KiB"
		refusal = status.New(codes.ResourceExhausted, words)
	}
	if code == 429 {
		writer.Header().Set("Retry-After", strconv.Itoa(seconds))
		refusal = must(refusal.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(time.Duration(seconds) * time.Second)}))
	}
	encoded := must(proto.Marshal(refusal.Proto()))
	switch {
	case isGRPC(request):
		writer.Header().Del("Retry-After")
		writer.Header().Set("Content-Type", "application/grpc")
		writer.Header().Set("Grpc-Status", strconv.Itoa(int(refusal.Code())))
		writer.Header().Set("Grpc-Message", words)
		writer.Header().Set("Grpc-Status-Details-Bin", base64.RawStdEncoding.EncodeToString(encoded))
	case strings.HasPrefix(request.URL.Path, "/push"):
		http.Error(writer, fmt.Sprintf(`{"message": %q}`, words), code)
	default:
		writer.WriteHeader(code)
		writer.Write(encoded)
	}
}

func acceptPart(writer http.ResponseWriter, request *http.Request) {
	answer := pmetricotlp.NewExportResponse()
	answer.PartialSuccess().SetRejectedDataPoints(3)
	answer.PartialSuccess().SetErrorMessage("injected fault partial")
	encoded := must(answer.MarshalProto())
	if isGRPC(request) {
		writer.Header().Set("Content-Type", "application/grpc")
		writer.Header().Set("Trailer", "Grpc-Status")
		defer writer.Header().Set("Grpc-Status", "0")
		encoded = append([]byte{0, 0, 0, 0, byte(len(encoded))}, encoded...)
	}
	writer.Write(encoded)
}

func (f faulty) pass(writer http.ResponseWriter, request *http.Request, body []byte) {
	transport := &http.Transport{Protocols: new(http.Protocols), DisableKeepAlives: true}
	transport.Protocols.SetUnencryptedHTTP2(isGRPC(request))
	transport.Protocols.SetHTTP1(!isGRPC(request))
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: f.backend})
	proxy.Transport = transport
	request.Body = io.NopCloser(bytes.NewReader(body))
	proxy.ServeHTTP(writer, request)
}

func (f faulty) ServeHTTP(writer http.ResponseWriter, request *http.Request) {
	body, err := io.ReadAll(request.Body)
	if err != nil {
		return
	}
	fault, argument, _ := strings.Cut(strings.TrimSpace(string(must(os.ReadFile(f.faultFile)))), " ")
	code, _ := strconv.Atoi(fault)
	number, _ := strconv.Atoi(argument)
	if code == 413 && len(body) <= number {
		fault = ""
	}
	check(emit(object{
		"kind":    "request",
		"path":    request.URL.Path,
		"headers": request.Header,
		"fault":   fault,
		"digest":  fmt.Sprintf("%x", sha256.Sum256(body)),
		"seconds": float64(time.Now().UnixMicro()) / 1e6,
	}))
	switch fault {
	case "":
		f.pass(writer, request, body)
	case "hang":
		<-request.Context().Done()
	case "reset":
		panic(http.ErrAbortHandler)
	case "partial":
		acceptPart(writer, request)
	default:
		refuse(writer, request, code, number)
	}
}
