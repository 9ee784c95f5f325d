package main

import (
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"

	"connectrpc.com/connect"
	"github.com/google/pprof/profile"
	pushv1 "github.com/grafana/pyroscope/api/gen/proto/go/push/v1"
	"github.com/grafana/pyroscope/api/gen/proto/go/push/v1/pushv1connect"
)

// pusher adds up what counts against Pyroscope's limits.
type pusher struct {
	lock            sync.Mutex
	bytes, unpacked int
	series          map[string]bool
}

func (p *pusher) Push(_ context.Context, request *connect.Request[pushv1.PushRequest]) (*connect.Response[pushv1.PushResponse], error) {
	p.lock.Lock()
	defer p.lock.Unlock()
	var err error
	for _, series := range request.Msg.Series {
		labels := object{}
		for _, label := range series.Labels {
			labels[label.Name] = label.Value
		}
		for _, raw := range series.Samples {
			err = errors.Join(err, p.printPprof(raw.RawProfile, labels, request.Header().Get("X-Scope-OrgID")))
		}
	}
	p.bytes += request.Msg.SizeVT()
	err = errors.Join(err, emit(object{"kind": "totals", "bytes": p.bytes, "unpacked": p.unpacked, "series": len(p.series)}))
	return connect.NewResponse(&pushv1.PushResponse{}), err
}

func (p *pusher) printPprof(data []byte, labels object, tenant string) error {
	p.unpacked += len(must(io.ReadAll(must(gzip.NewReader(bytes.NewReader(data))))))
	parsed, err := profile.ParseData(data)
	if err != nil {
		return err
	}
	last, number := len(parsed.SampleType)-1, profiles.Add(1)
	for _, sample := range parsed.Sample {
		for _, kind := range parsed.SampleType {
			p.series[fmt.Sprint(kind.Type, labels, sample.Label)] = true
		}
		var stack []object
		for _, location := range sample.Location {
			for _, line := range location.Line {
				stack = append(stack, object{"name": line.Function.Name, "source": line.Function.Filename, "line": line.Line})
			}
		}
		err = errors.Join(err, emit(object{
			"kind":       "sample",
			"profile":    number,
			"start":      parsed.TimeNanos,
			"tenant":     tenant,
			"resource":   labels,
			"type":       parsed.SampleType[last].Type,
			"unit":       parsed.SampleType[last].Unit,
			"values":     sample.Value[last:],
			"attributes": sample.Label,
			"stack":      stack,
		}))
	}
	return err
}

// runPyroscope serves the push API from Pyroscope's published module. It is the server's decoder, not its storage.
func runPyroscope(address string) {
	routes := http.NewServeMux()
	routes.Handle(pushv1connect.NewPusherServiceHandler(&pusher{series: map[string]bool{}}))
	serve(address, routes)
}
