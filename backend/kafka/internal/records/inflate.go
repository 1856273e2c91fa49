package records

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/klauspost/compress/snappy"
	"github.com/klauspost/compress/zstd"
	"github.com/segmentio/kafka-go/compress"
)

// maxInflated bounds the size of a batch after decompression.
const maxInflated = 128 << 20

var errInflated = fmt.Errorf("%w: it is over %d MiB uncompressed", ErrUnsupported, maxInflated>>20)

// inflate decompresses src into dst's memory. kafka-go's snappy and zstd
// readers allocate whatever size the input claims, so those two bypass it.
func inflate(dst, src []byte, c compress.Compression) ([]byte, error) {
	switch c {
	case compress.Snappy:
		return inflateSnappy(dst[:0], src)
	case compress.Zstd:
		return inflateZstd(dst[:0], src)
	case compress.Gzip, compress.Lz4:
		r := c.Codec().NewReader(bytes.NewReader(src))
		defer func() { _ = r.Close() }() // Reading reports the same errors.
		out := bytes.NewBuffer(dst[:0])
		if n, err := out.ReadFrom(io.LimitReader(r, maxInflated+1)); n <= maxInflated {
			return out.Bytes(), err
		}
		return nil, errInflated
	default:
		return nil, fmt.Errorf("%w: unknown compression %d", ErrUnsupported, c)
	}
}

var zstdDecoder = sync.OnceValues(func() (*zstd.Decoder, error) {
	return zstd.NewReader(nil, zstd.WithDecoderMaxMemory(maxInflated))
})

func inflateZstd(dst, src []byte) ([]byte, error) {
	decoder, err := zstdDecoder()
	if err != nil {
		return nil, err
	}
	dst, err = decoder.DecodeAll(src, dst)
	if errors.Is(err, zstd.ErrDecoderSizeExceeded) {
		return nil, errInflated
	}
	return dst, err
}

// inflateSnappy reads one bare block, or the framed blocks that Java writes.
func inflateSnappy(dst, src []byte) ([]byte, error) {
	const frameMagic, frameHeaderSize = "\x82SNAPPY\x00", 16
	if len(src) < frameHeaderSize || !bytes.HasPrefix(src, []byte(frameMagic)) {
		return appendSnappyBlock(dst, src)
	}
	for src = src[frameHeaderSize:]; len(src) > 0; {
		if len(src) < 4 || int64(binary.BigEndian.Uint32(src)) > int64(len(src)-4) {
			return nil, io.ErrUnexpectedEOF
		}
		end := 4 + int(binary.BigEndian.Uint32(src))
		var err error
		if dst, err = appendSnappyBlock(dst, src[4:end]); err != nil {
			return nil, err
		}
		src = src[end:]
	}
	return dst, nil
}

func appendSnappyBlock(dst, block []byte) ([]byte, error) {
	size, err := snappy.DecodedLen(block)
	if err != nil {
		return nil, err
	}
	if size > maxInflated-len(dst) {
		return nil, errInflated
	}
	start := len(dst)
	dst = slices.Grow(dst, size)[:start+size]
	_, err = snappy.Decode(dst[start:], block)
	return dst, err
}
