package storetest

import (
	"context"
	"fmt"

	"github.com/stretchr/testify/require"

	"github.com/orderedmq/orderedmq/ordered"
	"github.com/orderedmq/orderedmq/ordered/ledger"
)

func applyTests[T any]() []test[T] {
	return []test[T]{
		{"Once", usual, func(f *fixture[T]) {
			f.applyOne(ref("a"), applied)
			f.applyOne(ref("a"), duplicate)
			f.owner(1).applyOne(ref("a"), duplicate)
			f.partition(3).applyOne(ref("a"), duplicate)
			f.applyOne(ref("b"), applied)
			f.wantEffects("a", "b")
		}},
		{"EffectIsNotCalledForSettledMessages", usual, func(f *fixture[T]) {
			f.applyOne(ref("a"), applied)
			f.bury(ref("b"), "why", false, dead("why"))
			for _, r := range []ledger.Ref{ref("a"), ref("b"), seq(2)} {
				_, err := f.Store.Apply(f.ctx, f.scope, []ledger.Ref{r}, func(context.Context, T, []int) error {
					f.Errorf("the effect was called for %+v", r)
					return nil
				})
				require.NoError(f, err)
			}
		}},
		{"BatchLeavesOutSettledAndRepeatedIDs", usual, func(f *fixture[T]) {
			f.applyOne(ref("b"), applied)
			f.bury(ref("d"), "why", false, dead("why"))
			f.apply([]ledger.Ref{ref("z"), ref("b"), ref("c"), ref("z"), ref("d"), ref("a")},
				applied, duplicate, applied, duplicate, dead("why"), applied)
			f.apply([]ledger.Ref{ref("z"), ref("c"), ref("a")}, duplicate, duplicate, duplicate)
			f.wantEffects("b", "z", "c", "a")
		}},
		{"LargeBatch", usual, func(f *fixture[T]) {
			var refs []ledger.Ref
			for _, id := range upTo(10_000) {
				refs = append(refs, ref(id))
			}
			for _, want := range []ledger.Outcome{applied, duplicate} {
				outcomes, err := f.Store.Apply(f.ctx, f.scope, refs, func(ctx context.Context, tx T, fresh []int) error {
					return f.Append(ctx, tx, f.log(key), fmt.Sprint(len(fresh)))
				})
				require.NoError(f, err)
				require.Len(f, outcomes, len(refs))
				for _, got := range outcomes {
					require.Equal(f, want, got)
				}
			}
			f.wantEffects("10000")
		}},
		{"EffectWithoutWrites", usual, func(f *fixture[T]) {
			outcomes, err := f.Store.Apply(f.ctx, f.scope, []ledger.Ref{ref("a")}, func(context.Context, T, []int) error { return nil })
			require.NoError(f, err)
			require.Equal(f, []ledger.Outcome{applied}, outcomes)
			f.applyOne(ref("a"), duplicate)
		}},
		{"ErrorRollsBack", usual, func(f *fixture[T]) {
			for _, refs := range [][]ledger.Ref{{ref("a"), ref("b")}, {seq(1), seq(2)}} {
				// The message's own fault, although it looks like a lost connection.
				verdict := ordered.Permanent(fmt.Errorf("call the bank: %w", context.DeadlineExceeded))
				_, err := f.Store.Apply(f.ctx, f.scope, refs, func(ctx context.Context, tx T, fresh []int) error {
					if err := f.write(refs...)(ctx, tx, fresh); err != nil {
						return err
					}
					return verdict
				})
				require.Same(f, verdict, err)
				f.apply(refs, applied, applied)
			}
			f.wantEffects("a", "b", "1", "2")
		}},
		{"PanicRollsBack", usual, func(f *fixture[T]) {
			// More often than a pool has connections, in case each leaks one.
			for range 40 {
				require.Panics(f, func() {
					_, _ = f.Store.Apply(f.ctx, f.scope, []ledger.Ref{ref("a")}, func(ctx context.Context, tx T, fresh []int) error {
						panic(fmt.Sprint("after writing: ", f.write(ref("a"))(ctx, tx, fresh)))
					})
				})
			}
			f.wantEffects()
			f.applyOne(ref("a"), applied)
			f.wantEffects("a")
		}},
		{"CancellationIsAllOrNothing", usual, func(f *fixture[T]) {
			ctx, cancel := context.WithCancel(f.ctx)
			defer cancel()
			_, _ = f.Store.Apply(ctx, f.scope, []ledger.Ref{ref("a")}, func(ctx context.Context, tx T, fresh []int) error {
				defer cancel()
				return f.write(ref("a"))(ctx, tx, fresh)
			})
			_, err := f.persist([]ledger.Ref{ref("a")}, f.write(ref("a")))
			require.NoError(f, err)
			f.wantEffects("a")
		}},
		{"OddKeysAndIDs", usual, func(f *fixture[T]) {
			refs := []ledger.Ref{{Key: "", ID: "x"}, {Key: "ab", ID: "c"}, {Key: "a", ID: "bc"}, {Key: "a", ID: "b:x"}}
			for _, name := range oddNames() {
				refs = append(refs, ledger.Ref{Key: name, ID: "x"}, ledger.Ref{Key: name, ID: "y", Seq: 1}, ref(name))
			}
			for _, want := range []ledger.Outcome{applied, duplicate} {
				for _, r := range refs {
					f.applyOne(r, want)
				}
			}
		}},
		{"ScopesAreApartAndForgotten", usual, scopesAreApart[T]},
		{"PartialIsNeverRepeated", usual, func(f *fixture[T]) {
			outcomes := f.breakHalfway(ref("a"), ref("b"))
			require.Equal(f, early, outcomes[1])
			f.apply([]ledger.Ref{ref("a"), ref("c")}, outcomes[0], early)
			f.owner(1).applyOne(ref("b"), outcomes[0])
			f.wantEffects("a", "b")
		}},
	}
}

func scopesAreApart[T any](f *fixture[T]) {
	g := f.scope.Group
	scopes := []*fixture[T]{f}
	for _, s := range []ledger.Scope{
		{Group: g, Topic: "Orders"}, {Group: g, Topic: "orders "}, {Group: g, Topic: "orders2"}, {Group: g, Topic: "*"},
		{Group: g + "o", Topic: "rders"}, {Group: g + "2", Topic: "orders"}, {Group: g + "{}", Topic: "orders"},
	} {
		scopes = append(scopes, f.in(s))
	}
	fill := func(f *fixture[T]) {
		require.Empty(f, f.index())
		f.wantHead()
		f.partition(1).applyOne(ref("a"), applied)
		f.applyOne(seq(1), applied)
		f.partition(2).park(ref("b"))
	}
	for _, f := range scopes {
		fill(f)
	}
	require.NoError(f, f.Store.Forget(f.ctx, f.scope))
	fill(f)
	for _, f := range scopes {
		f.applyOne(ref("a"), duplicate)
		f.applyOne(seq(1), waiting(duplicate))
		f.wantHead(ref("b"))
		require.Len(f, f.index(), 1)
	}
}

func buryTests[T any]() []test[T] {
	return []test[T]{
		{"WithoutNote", usual, func(f *fixture[T]) {
			f.bury(ref("a"), "", false, applied)
			f.bury(ref("a"), "", false, duplicate)
			f.bury(ref("a"), "why", true, duplicate)
			f.applyOne(ref("a"), duplicate)
			f.wantEffects()
		}},
		{"WithNote", usual, func(f *fixture[T]) {
			for i, note := range oddNames() {
				r := ref(fmt.Sprint(i))
				f.bury(r, note, false, dead(note))
				f.bury(r, "another", true, dead(note))
				f.bury(r, "", false, dead(note))
				f.owner(1).applyOne(r, dead(note))
			}
			f.wantEffects()
		}},
		{"LosesToTheEffect", usual, func(f *fixture[T]) {
			f.applyOne(ref("a"), applied)
			f.bury(ref("a"), "why", true, duplicate)
			f.applyOne(ref("a"), duplicate)
		}},
		{"OnlyForceReplacesPartial", usual, func(f *fixture[T]) {
			partial := f.breakHalfway(ref("a"), ref("b"))[0]
			f.bury(ref("a"), "", false, partial)
			f.bury(ref("a"), "why", false, partial)
			f.bury(ref("a"), "why", true, dead("why"))
			f.bury(ref("b"), "", true, applied)
			f.apply([]ledger.Ref{ref("a"), ref("b"), ref("c")}, dead("why"), duplicate, applied)
		}},
	}
}
