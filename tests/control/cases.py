"""Small models whose sizes, branches or trips depend on values. onnxruntime has the right answers."""

import numpy as np

from tests.operators.support import Example, between, floats, normal

ZERO, ONE = np.array(0), np.array(1)


def longs(*values):
    return np.array(values, np.int64)


def in_turn(*values):
    """Input values: one of these for each shape, in order."""

    def value(random, sizes, dims):
        return values[dims["n"] % len(values)]

    return value


def corners(random, sizes, dims):
    """Boxes that overlap a lot, some with their corners swapped."""
    return np.tile(random.uniform(0, 10, (*sizes[:2], 2)), 2) + random.uniform(-3, 3, sizes)


def coarse(random, sizes, dims):
    """With many ties."""
    return random.integers(-20, 21, sizes) / 20


def suppression(shapes, most, overlap=0.5, least=0.1, centred=0):
    return Example(
        f"""(float[n,m,4] boxes, float[n,c,m] scores) => (y) {{
            y = NonMaxSuppression<center_point_box = {centred}>(boxes, scores, most, overlap, least)
        }}""",
        shapes,
        weights={"most": longs(most), "overlap": floats(overlap), "least": floats(least)},
        values={"boxes": corners, "scores": coarse},
    )


MEASURED = {
    "non_zero": Example(
        """(bool[n,5] mask, float[n,5] x) => (at, picked, total) {
            at = NonZero(mask) rows = Transpose(at) picked = GatherND(x, rows) total = ReduceSum(picked)
        }""",
        [(7,), (0,), (1,), (32,)],
    ),
    "non_zero_in_chunks": Example("(bool[n,m,70] x) => (y) { y = NonZero(x) }", [(3, 41), (1, 1), (2, 0), (2, 512)]),
    "compress": Example(
        """(float[n,m,3] x, bool[m] keep, bool[4] few) => (y, z) {
            y = Compress<axis = 1>(x, keep) z = Compress(x, few)
        }""",
        [(2, 9), (1, 2), (3, 40)],
    ),
    "unique": Example(
        """(int64[n] x, int64[n,2] pairs) => (a, b, c, d, e, f, g, h) {
            a, b, c, d = Unique(x) e, f, g, h = Unique<axis = 0, sorted = 0>(pairs)
        }""",
        [(50,), (1,), (300,)],
        values={"x": between(-9, 9), "pairs": between(0, 4)},
    ),
    "suppression": suppression([(2, 60, 3), (1, 1, 1), (1, 700, 2)], 20),
    "suppression_in_many_rounds": suppression([(1, 1000, 2), (1, 257, 1)], 2**63 - 1, 0.7, -2, centred=1),
    "suppression_with_given_limits": Example(
        """(float[1,n,4] boxes, float[1,2,n] scores, int64[1] most, float[1] overlap) => (y) {
            y = NonMaxSuppression(boxes, scores, most, overlap)
        }""",
        [(30,), (31,), (32,)],
        values={"boxes": corners, "most": in_turn([3], [0], [100]), "overlap": in_turn([0.3], [0.0], [1.0])},
    ),
    "range": Example(
        """(int64[n] lengths, float stop, int64 step) => (mask, ticks, down) {
            longest = ReduceMax<keepdims = 0>(lengths) r = Range(zero, longest, one)
            column = Unsqueeze(lengths, ones) mask = Less(r, column)
            ticks = Range(start, stop, tenth) down = Range(longest, zero, step)
        }""",
        [(3,), (4,), (5,)],
        weights={"zero": ZERO, "one": ONE, "ones": longs(1), "start": np.float32(0), "tenth": np.float32(0.1)},
        values={"lengths": between(0, 40), "stop": in_turn(0.3, -1.0, 7.25), "step": in_turn(-3, 2, -1)},
    ),
    "slice": Example(
        """(float[n,9] x, int64[1] a, int64[1] b) => (forth, back, single) {
            forth = Slice(x, a, b, one, two) back = Slice(x, b, a, zero, minus)
            next = Add(a, one) single = Slice(x, a, next, one)
        }""",
        [(5,), (6,), (7,), (8,)],
        weights={"zero": longs(0), "one": longs(1), "two": longs(2), "minus": longs(-1)},
        values={"a": in_turn([1], [-4], [0], [8]), "b": in_turn([8], [2**63 - 1], [0], [-100])},
    ),
    "reshape": Example(
        """(float[n,12] x, int64[3] shape, int64[1] width) => (y, z) {
            r = Reshape(x, shape) y = Softmax(r)
            tail = Concat<axis = 0>(minus, width) s = Reshape(x, tail) z = ReduceSum(s, minus)
        }""",
        [(3,), (4,), (5,)],
        weights={"minus": longs(-1)},
        values={"shape": in_turn([0, 3, 4], [-1, 2, 8], [10, 1, 6]), "width": in_turn([4], [48], [1])},
    ),
    "expand": Example(
        """(float[3,1] x, int64[3] shape, bool[n] unused) => (y, filled, tiled) {
            y = Expand(x, shape) filled = ConstantOfShape(shape) two = Slice(shape, one, three) tiled = Tile(x, two)
        }""",
        [(0,), (1,), (2,)],
        weights={"one": longs(1), "three": longs(3)},
        values={"shape": in_turn([2, 3, 5], [1, 1, 300], [4, 3, 0])},
    ),
    "top_k": Example(
        "(float[n,20] x, int64[1] k) => (y, at) { y, at = TopK(x, k) }",
        [(3,), (4,), (5,)],
        values={"k": in_turn([5], [20], [1])},
    ),
    "slice_to_a_count_of_at_most_one": Example(
        """(float[1] flag, float[n] x) => (y) {
            at = NonZero(flag) count = Shape<start = 1>(at) y = Slice(x, zeros, count)
        }""",
        [(4,), (5,)],
        weights={"zeros": longs(0)},
        values={"flag": in_turn([0], [1])},
    ),
    "count_that_wraps": Example(
        """(int64 k, bool[n] unused) => (y) {
            low = Min(k, one) byte = Cast<to = 2>(low) count = Cast<to = 7>(byte) y = Range(zero, count, one)
        }""",
        [(0,), (1,)],
        weights={"zero": ZERO, "one": ONE},
        values={"k": in_turn(3, -200)},
    ),
    "many_counts_joined": Example(
        "(float[n,20] x) => (y) {"
        + " ".join(
            f"c{k} = Gather<axis = 1>(x, i{k}) m{k} = Less(c{k}, cut) p{k} = Compress(c{k}, m{k})" for k in range(20)
        )
        + f" all = Concat<axis = 0>({', '.join(f'p{k}' for k in range(20))}) y = Neg(all) }}",
        [(6,), (1,)],
        weights={"cut": np.float32(0)} | {f"i{k}": np.array(k) for k in range(20)},
    ),
}

MERGED_DECODER = """(float[n,new,4] x, float[n,past,4] cache, bool[1] use_cache) => (y, present) {
    y, present = If(use_cache) <
        then_branch = later () => (y1, p1) {
            k1 = MatMul(x, w) p1 = Concat<axis = 1>(cache, k1) t1 = Transpose<perm = [0, 2, 1]>(p1)
            s1 = MatMul(x, t1) a1 = Softmax(s1) y1 = MatMul(a1, p1)
        },
        else_branch = first () => (y2, p2) {
            p2 = MatMul(x, w) t2 = Transpose<perm = [0, 2, 1]>(p2)
            s2 = MatMul(x, t2) a2 = Softmax(s2) y2 = MatMul(a2, p2)
        }
    >
}"""

RECURRENT = """(float[n,time,3] x) => (y, last) {
    by_time = Transpose<perm = [1, 0, 2]>(x) shape = Shape(by_time) steps = Gather(shape, zero)
    rows = Shape<end = 1>(x) state = Concat<axis = 0>(rows, four) h0 = ConstantOfShape(state)
    go = Less(zero, steps) drift = ReduceMean(x) bias = Gather(drift, zero)
    k, last, all = Loop(steps, go, zero, h0) <body = step (int64 i, bool c, int64 at, float[n,4] h)
    => (more, at2, h2, o) {
        r = Gather(by_time, at) p = MatMul(r, w) q = MatMul(h, u) v = Sum(p, q, bias) h2 = Tanh(v)
        z = MatMul(h2, u) o = Softmax(z) at2 = Add(at, one) more = Less(at2, steps)
    }>
    y = Transpose<perm = [1, 0, 2]>(all)
}"""

HALVING = """(float[n] x, int64 trips) => (y, history) {
    y, history = Loop(trips, yes, x) <body = step (int64 i, bool c, float[n] v) => (more, next, top) {
        next = Mul(v, half) size = Abs(next) top = ReduceMax<keepdims = 0>(size) more = Greater(top, small)
    }>
}"""
HALVING_WEIGHTS = {"yes": np.array(True), "half": np.float32(0.5), "small": np.float32(1e-3)}

CONTROL = {
    "merged_decoder": Example(
        MERGED_DECODER,
        [(2, 5, 0), (1, 1, 5), (3, 2, 7)],
        weights={"w": normal(4, 4)},
        values={"use_cache": in_turn([False], [True])},
    ),
    "nested_branches": Example(
        """(float[n] x) => (y) {
            sum = ReduceSum<keepdims = 0>(x) positive = Greater(sum, zero) e = Exp(x)
            r = If(positive) <
                then_branch = a () => (kept) { m = Greater(x, zero) kept = Compress(e, m) },
                else_branch = b () => (other) {
                    count = Size(x) many = Greater(count, three)
                    other = If(many) <
                        then_branch = c () => (twice) { twice = Concat<axis = 0>(e, x) },
                        else_branch = d () => (table) { table = Constant<value_floats = [1.0, 2.0]>() }
                    >
                }
            >
            y = Neg(r)
        }""",
        [(n,) for n in (1, 2, 3, 4, 5, 6, 7, 8, 9, 0)],
        weights={"zero": np.float32(0), "three": np.array(3)},
    ),
    "dead_branch_with_a_negative_size": Example(
        """(int64 k, float[n] x) => (r, y) {
            r = Range(zero, k, one) positive = Greater(k, zero)
            y = If(positive) <
                then_branch = a () => (p) { shape = Unsqueeze(k, zeros) p = ConstantOfShape(shape) },
                else_branch = b () => (q) { q = Neg(x) }
            >
        }""",
        [(2,), (3,)],
        weights={"zero": ZERO, "one": ONE, "zeros": longs(0)},
        values={"k": in_turn(3, -1)},
    ),
    "dead_branch_with_a_stray_index": Example(
        """(float[n] x) => (y) {
            count = Size(x) few = Less(count, two)
            y = If(few) <
                then_branch = a () => (p) { r = Range(zero, two, one) p = Gather(r, count) },
                else_branch = b () => (q) { q = Identity(two) }
            >
        }""",
        [(1,), (4,)],
        weights={"zero": ZERO, "one": ONE, "two": np.array(2)},
    ),
    "cache_that_starts_empty": Example(
        """(float[n,4] x, int64 trips) => (y) {
            y, cache = Loop(trips, "", x, empty) <
                body = step (int64 i, bool c, float[n,4] h, float[?,4] past) => (c2, h2, present) {
                    c2 = Identity(c) p = MatMul(h, w) s = Softmax(p) k = MatMul(s, w)
                    present = Concat<axis = 0>(past, k) sum = ReduceSum(present, zeros) h2 = Add(h, sum)
                }
            >
        }""",
        [(2,), (3,)],
        weights={"empty": np.zeros((0, 4), np.float32), "w": normal(4, 4), "zeros": longs(0)},
        values={"trips": in_turn(5, 0)},
    ),
    "recurrent": Example(
        RECURRENT,
        [(2, 6), (1, 9), (3, 1)],
        weights={"w": normal(3, 4), "u": normal(4, 4), "zero": ZERO, "one": ONE, "four": longs(4)},
    ),
    "until_small": Example(HALVING, [(3,), (4,), (5,)], weights=HALVING_WEIGHTS, values={"trips": in_turn(100, 4, 1)}),
    "growing_and_swapping": Example(
        """(float[n,2] x, int64 trips) => (grown, a, b) {
            negative = Neg(x)
            grown, a, b = Loop(trips, "", x, x, negative) <
                body = step (int64 i, bool c, float[?,2] g, float[n,2] p, float[n,2] q) => (c2, g2, p2, q2) {
                    c2 = Identity(c) mean = ReduceSum(g, zeros) row = Sin(mean) g2 = Concat<axis = 0>(g, row)
                    p2 = Identity(q) q2 = Identity(p)
                }
            >
        }""",
        [(3,), (4,), (5,)],
        weights={"zeros": longs(0)},
        values={"trips": in_turn(0, 3, 70)},
        tolerance=2e-3,
    ),
    "nested_loops": Example(
        """(float[n,3] x, int64 trips) => (y, all) {
            rows = Shape<end = 1>(x) count = Squeeze(rows, zeros) scale = Sigmoid(x)
            y, all = Loop(trips, "", x) <body = outer (int64 i, bool c, float[n,3] v) => (c2, next, sums) {
                c2 = Identity(c)
                sums = Loop(count, "") <body = inner (int64 j, bool d) => (d2, sum) {
                    d2 = Identity(d) from = Unsqueeze(j, zeros) to = Add(from, ones)
                    row = Slice(v, from, to, zeros) scaled = Mul(row, scale) sum = ReduceSum(scaled, zeros)
                }>
                flat = Squeeze(sums, ones) wave = Sin(flat) next = Add(wave, x)
            }>
        }""",
        [(3,), (4,), (5,)],
        weights={"zeros": longs(0), "ones": longs(1)},
        values={"trips": in_turn(2, 3, 1)},
        tolerance=2e-4,
    ),
    "scan": Example(
        """(float[n,time,2] x, float[n,2] first) => (last, y) {
            last, y = Scan(first, x) <
                num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [1], scan_output_directions = [1],
                body = step (float[n,2] h, float[n,2] item) => (h2, o) { v = Add(h, item) h2 = Tanh(v) o = Neg(h2) }
            >
        }""",
        [(2, 5), (1, 1), (3, 70)],
    ),
    "sequences": Example(
        """(float[n,6] x, int64 which) => (y, picked, length) {
            parts = SplitToSequence<axis = 1>(x, two) first = SequenceAt(parts, zero) e = Exp(first)
            longer = SequenceInsert(parts, e, one) shorter = SequenceErase(longer)
            mapped = SequenceMap(shorter, first) <
                body = each (float[n,2] a, float[n,2] b) => (float[n,2] c) { c = Mul(a, b) }
            >
            none = SequenceEmpty()
            built = Loop(two, "", none) <body = step (int64 i, bool go, seq(float[n,2]) s) => (go2, s2) {
                go2 = Identity(go) item = SequenceAt(mapped, i) s2 = SequenceInsert(s, item)
            }>
            y = ConcatFromSequence<axis = 0, new_axis = 1>(built)
            picked = SequenceAt(mapped, which) length = SequenceLength(longer)
        }""",
        [(3,), (4,)],
        weights={"zero": ZERO, "one": ONE, "two": np.array(2)},
        values={"which": in_turn(2, -3)},
    ),
}

CASES = MEASURED | CONTROL
