package settings

import (
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"
)

// Log says how to log.
type Log struct {
	Level slog.Level
	JSON  bool
}

// Logger writes to standard error.
func (l Log) Logger() *slog.Logger { return l.LoggerTo(os.Stderr) }

// LoggerTo writes each record to w in one call.
func (l Log) LoggerTo(w io.Writer) *slog.Logger {
	options := &slog.HandlerOptions{Level: l.Level}
	if l.JSON {
		return slog.New(slog.NewJSONHandler(w, options))
	}
	return slog.New(slog.NewTextHandler(w, options))
}

const silent = slog.LevelError + 4

// levels has Istio's names too.
var levels = map[string]slog.Level{
	"trace":   slog.LevelDebug,
	"debug":   slog.LevelDebug,
	"info":    slog.LevelInfo,
	"warn":    slog.LevelWarn,
	"warning": slog.LevelWarn,
	"error":   slog.LevelError,
	"fatal":   silent,
	"none":    silent,
}

func logLevel(text string) (slog.Level, error) {
	items, _ := names(text)
	if len(items) == 0 {
		return slog.LevelInfo, nil
	}
	lowest := silent
	for _, item := range items {
		level, ok := levels[strings.ToLower(item[strings.LastIndex(item, ":")+1:])]
		if !ok {
			return 0, fmt.Errorf("%q does not end in debug, info, warn, error or none", item)
		}
		lowest = min(lowest, level)
	}
	return lowest, nil
}
