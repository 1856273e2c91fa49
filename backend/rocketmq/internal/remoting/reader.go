package remoting

import "encoding/binary"

// Reader takes big-endian values off the front of Rest. Once one does not fit,
// Short is set and all reads return zero values.
type Reader struct {
	Rest  []byte
	Short bool
}

// Bytes returns the next n bytes, without copying them.
func (r *Reader) Bytes(n int) []byte {
	if n < 0 || n > len(r.Rest) {
		r.Rest, r.Short = nil, true
		return nil
	}
	b := r.Rest[:n:n]
	r.Rest = r.Rest[n:]
	return b
}

// Uint8 returns the next byte.
func (r *Reader) Uint8() int {
	if b := r.Bytes(1); !r.Short {
		return int(b[0])
	}
	return 0
}

// Int16 returns the next two bytes.
func (r *Reader) Int16() int {
	if b := r.Bytes(2); !r.Short {
		return int(int16(binary.BigEndian.Uint16(b)))
	}
	return 0
}

// Int32 returns the next four bytes.
func (r *Reader) Int32() int {
	if b := r.Bytes(4); !r.Short {
		return int(int32(binary.BigEndian.Uint32(b)))
	}
	return 0
}

// Int64 returns the next eight bytes.
func (r *Reader) Int64() int64 {
	if b := r.Bytes(8); !r.Short {
		return int64(binary.BigEndian.Uint64(b))
	}
	return 0
}
