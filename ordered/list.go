package ordered

// links is embedded in the elements of a list. Unlike container/list, this
// costs no allocation of its own for each message.
type links[T any] struct{ prev, next *T }

func (l *links[T]) link() *links[T] { return l } //nolint:unused // list calls it through its type parameter.

// list is a doubly linked list. Its zero value is empty.
type list[T any, P interface {
	*T
	link() *links[T]
}] struct{ head, tail *T }

func (l *list[T, P]) push(e *T) {
	P(e).link().prev = l.tail
	if l.tail == nil {
		l.head = e
	} else {
		P(l.tail).link().next = e
	}
	l.tail = e
}

func (l *list[T, P]) remove(e *T) {
	link := P(e).link()
	if link.prev == nil {
		l.head = link.next
	} else {
		P(link.prev).link().next = link.next
	}
	if link.next == nil {
		l.tail = link.prev
	} else {
		P(link.next).link().prev = link.prev
	}
	*link = links[T]{}
}
