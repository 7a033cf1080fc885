//go:build !oldest

package main

import (
	"flag"

	"github.com/containerd/nri/pkg/adaptation"
	validator "github.com/containerd/nri/plugins/default-validator"
)

func init() {
	flag.Func("require", "refuse containers while this plugin is away", func(plugin string) error {
		config := validator.DefaultValidatorConfig{Enable: true, RequiredPlugins: []string{plugin}}
		options = append(options, adaptation.WithDefaultValidator(&config))
		return nil
	})
}
