package main

import (
	"context"
	"errors"
	"log"
	"os"
	"slices"
	"strings"
	"sync/atomic"

	"go.opentelemetry.io/collector/component"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/confmap/provider/fileprovider"
	"go.opentelemetry.io/collector/exporter"
	"go.opentelemetry.io/collector/exporter/exporterhelper"
	"go.opentelemetry.io/collector/exporter/exporterhelper/xexporterhelper"
	"go.opentelemetry.io/collector/exporter/xexporter"
	"go.opentelemetry.io/collector/featuregate"
	"go.opentelemetry.io/collector/otelcol"
	"go.opentelemetry.io/collector/pdata/pmetric"
	"go.opentelemetry.io/collector/pdata/pprofile"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
	"go.opentelemetry.io/collector/service/telemetry/otelconftelemetry"
)

// profileCount numbers the profiles, so that a test can tell two that have the same time and labels.
var profileCount atomic.Int64

// printProfiles follows every index through the dictionary, so a wrong one fails the request.
func printProfiles(_ context.Context, profiles pprofile.Profiles) error {
	dictionary := profiles.Dictionary()
	text := func(index int32) string { return dictionary.StringTable().At(int(index)) }
	attributes := func(indices []int32) object {
		found := object{}
		for _, index := range indices {
			attribute := dictionary.AttributeTable().At(int(index))
			found[text(attribute.KeyStrindex())] = attribute.Value().AsRaw()
		}
		return found
	}
	frames := func(sample pprofile.Sample) (stack []object) {
		for _, index := range dictionary.StackTable().At(int(sample.StackIndex())).LocationIndices().All() {
			location := dictionary.LocationTable().At(int(index))
			mapping := dictionary.MappingTable().At(int(location.MappingIndex()))
			for _, line := range location.Lines().All() {
				function := dictionary.FunctionTable().At(int(line.FunctionIndex()))
				stack = append(stack, object{
					"name":       text(function.NameStrindex()),
					"source":     text(function.FilenameStrindex()),
					"line":       line.Line(),
					"attributes": attributes(location.AttributeIndices().AsRaw()),
					"file":       text(mapping.FilenameStrindex()),
					"mapping":    attributes(mapping.AttributeIndices().AsRaw()),
				})
			}
		}
		return stack
	}
	link := func(sample pprofile.Sample) any {
		if sample.LinkIndex() == 0 {
			return nil
		}
		entry := dictionary.LinkTable().At(int(sample.LinkIndex()))
		return entry.TraceID().String() + " " + entry.SpanID().String()
	}
	var err error
	for _, resource := range profiles.ResourceProfiles().All() {
		for _, scope := range resource.ScopeProfiles().All() {
			for _, profile := range scope.Profiles().All() {
				number := profileCount.Add(1)
				if slices.Contains(strings.Fields(os.Getenv("DROPPED_TYPES")), text(profile.SampleType().TypeStrindex())) {
					continue
				}
				for _, sample := range profile.Samples().All() {
					err = errors.Join(err, emit(object{
						"kind":       "sample",
						"profile":    number,
						"start":      profile.Time(),
						"resource":   resource.Resource().Attributes().AsRaw(),
						"type":       text(profile.SampleType().TypeStrindex()),
						"unit":       text(profile.SampleType().UnitStrindex()),
						"period":     profile.Period(),
						"values":     sample.Values().AsRaw(),
						"attributes": attributes(sample.AttributeIndices().AsRaw()),
						"stack":      frames(sample),
						"link":       link(sample),
					}))
				}
			}
		}
	}
	return err
}

func exemplars(all pmetric.ExemplarSlice) (found []object) {
	for _, one := range all.All() {
		found = append(found, object{"link": one.TraceID().String() + " " + one.SpanID().String(), "value": one.DoubleValue()})
	}
	return found
}

func points(metric pmetric.Metric) (found []object) {
	switch metric.Type() {
	case pmetric.MetricTypeSum:
		for _, point := range metric.Sum().DataPoints().All() {
			found = append(found, object{"attributes": point.Attributes().AsRaw(), "value": point.DoubleValue()})
		}
	case pmetric.MetricTypeGauge:
		for _, point := range metric.Gauge().DataPoints().All() {
			found = append(found, object{"attributes": point.Attributes().AsRaw(), "value": point.DoubleValue()})
		}
	case pmetric.MetricTypeExponentialHistogram:
		for _, point := range metric.ExponentialHistogram().DataPoints().All() {
			found = append(found, object{
				"attributes": point.Attributes().AsRaw(),
				"count":      point.Count(),
				"sum":        point.Sum(),
				"scale":      point.Scale(),
				"offset":     point.Positive().Offset(),
				"buckets":    point.Positive().BucketCounts().AsRaw(),
				"exemplars":  exemplars(point.Exemplars()),
			})
		}
	default:
		log.Fatalf("%s has the unexpected type %s", metric.Name(), metric.Type())
	}
	return found
}

func printMetrics(_ context.Context, metrics pmetric.Metrics) (err error) {
	for _, resource := range metrics.ResourceMetrics().All() {
		for _, scope := range resource.ScopeMetrics().All() {
			for _, metric := range scope.Metrics().All() {
				for _, point := range points(metric) {
					point["kind"] = "point"
					point["name"] = metric.Name()
					point["resource"] = resource.Resource().Attributes().AsRaw()
					err = errors.Join(err, emit(point))
				}
			}
		}
	}
	return err
}

func printer() exporter.Factory {
	metrics := func(ctx context.Context, settings exporter.Settings, config component.Config) (exporter.Metrics, error) {
		return exporterhelper.NewMetrics(ctx, settings, config, printMetrics)
	}
	profiles := func(ctx context.Context, settings exporter.Settings, config component.Config) (xexporter.Profiles, error) {
		return xexporterhelper.NewProfiles(ctx, settings, config, printProfiles)
	}
	return xexporter.NewFactory(
		component.MustNewType("print"),
		func() component.Config { return &struct{}{} },
		xexporter.WithMetrics(metrics, component.StabilityLevelStable),
		xexporter.WithProfiles(profiles, component.StabilityLevelStable),
	)
}

// runCollector runs an OpenTelemetry Collector that has the receiver "otlp" and the exporter "print".
func runCollector(config string) {
	check(featuregate.GlobalRegistry().Set("service.profilesSupport", true))
	collector := must(otelcol.NewCollector(otelcol.CollectorSettings{
		BuildInfo: component.NewDefaultBuildInfo(),
		Factories: func() (otelcol.Factories, error) {
			return otelcol.Factories{
				Receivers: must(otelcol.MakeFactoryMap(otlpreceiver.NewFactory())),
				Exporters: must(otelcol.MakeFactoryMap(printer())),
				Telemetry: otelconftelemetry.NewFactory(),
			}, nil
		},
		ConfigProviderSettings: otelcol.ConfigProviderSettings{ResolverSettings: confmap.ResolverSettings{
			URIs:              []string{"file:" + config},
			ProviderFactories: []confmap.ProviderFactory{fileprovider.NewFactory()},
		}},
	}))
	check(collector.Run(context.Background()))
}
