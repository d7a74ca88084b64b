"""Random attention, for sketches and for layers, and the intervals of its results."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from intervals import Interval
from sketch import FLOATS, is_telling, require
from support.attention import alibi_bias, dropout_factors, unpaged, visible_keys
from support.graphs import configured, operation, pointwise, tensor

import tridnn.frontend as fe

MOST_SCORES = 4_000_000  # the reference holds about a kilobyte for each
HEAD_SIZES = (1, 8, 16, 24, 32, 40, 64, 64, 80, 128, 128, 256, 300, 512)


def product(a, b):
    return a.bilinear(torch.matmul, b, a.shape[-1])


def transposed(x):
    return x.map(lambda end: end.mT)


class Options:
    """Random settings and the shapes of the optional inputs, for scores of this shape."""

    def __init__(self, rng, shape, head_size, may_pack):
        batch, heads, queries, keys = self.shape = shape
        self.scale = rng.choice([0.5, 0.25, -0.5]) / 2 ** round(math.log2(head_size) / 2)
        self.settings = {
            "diagonal_alignment": rng.choice(list(fe.DiagonalAlignment)),
            "left_bound": rng.randint(1, keys + 1) if rng.chance(0.3) else None,
            "right_bound": rng.choice([None, None, 0, 0, rng.randint(0, keys)]),
            "alibi": rng.chance(0.25),
            "dropout_probability": rng.choice([0, 0, 0, 0.25]) if math.prod(shape) < 500_000 else 0,
        }
        self.cap = rng.choice([None, None, None, 2.0])
        self.offsets = {}
        """By side, for a ragged one. The samples leave no row out, since its results would be undefined."""
        for side, most in (("q", queries), ("kv", keys)):
            if may_pack and rng.chance(0.2):
                lengths = [most, *rng.choices([0, *range(most + 1)], k=batch - 1)]
                self.offsets[side] = (
                    torch.tensor([0, *rng.sample(lengths, batch)], device="cpu").cumsum(0).view(-1, 1, 1, 1)
                )
                self.settings[f"max_seq_len_{side}"] = most
        shapes = {port: tuple(rng.choice([1, n, n]) for n in shape) for port in ("bias", "mask")}
        shapes |= {"seq_len_q": (batch, 1, 1, 1), "seq_len_kv": (batch, 1, 1, 1), "sink": (1, heads, 1, 1)}
        self.shapes = {port: own for port, own in shapes.items() if rng.chance(0.3)}
        for side in self.offsets:
            self.shapes.pop(f"seq_len_{side}", None)

    def rows(self, side, heads, size):
        """The shape of a tensor with a row for each query, or for each key."""
        if side in self.offsets:
            return 1, heads, int(self.offsets[side][-1]), size
        return self.shape[0], heads, self.shape[2 if side == "q" else 3], size

    def setters(self, ports, dtype):
        found = {
            port if port in ("scale", "bias", "d_bias") else f"{port}_desc": value for port, value in ports.items()
        }
        if self.cap:
            working = torch.promote_types(dtype, torch.float32)
            s, t, u = (tensor(name, self.shape, working, virtual=True) for name in "stu")
            steps = (("TANH_FWD", t, s, 1 / self.cap), ("IDENTITY", u, t, self.cap))
            found["score_function"] = s, [pointwise(*step, compute_type=working, alpha=alpha) for *step, alpha in steps]
        return found | {"sdpa_desc": configured(fe.SdpaDescBuilder(), self.settings)}

    def padded(self, side, x):
        """A ragged tensor with a first axis for the samples, and zeros after each one's rows."""
        if side not in self.offsets:
            return x
        lengths, most = self.offsets[side].flatten().diff().tolist(), self.settings[f"max_seq_len_{side}"]
        return x.map(
            lambda end: torch.cat([F.pad(own, (0, 0, 0, most - own.shape[2])) for own in end.split(lengths, 2)])
        )

    def packed(self, side, x):
        if side not in self.offsets:
            return x
        lengths = self.offsets[side].flatten().diff().tolist()
        return x.map(
            lambda end: torch.cat([own[None, :, :length] for own, length in zip(end, lengths, strict=True)], 2)
        )


class Reference:
    """`known` has the inputs' intervals, by port. `rounding` is the relative error of a product's operands."""

    def __init__(self, options, known, dtype, tf32=False):
        sides = {"q": "q", "o": "q", "do": "q", "stats": "q", "k": "kv", "v": "kv"}
        known = {port: options.padded(sides.get(port), value) for port, value in known.items()}
        self.options, self.known, self.scale, self.dtype = options, known, options.scale, dtype
        self.working = torch.promote_types(dtype, torch.float32)
        self.tf32_error = 2**-10 * tf32
        _, heads, queries, keys = options.shape
        exact = {port: value.low for port, value in known.items()}
        exact |= {f"seq_len_{side}": exact[f"ragged_offset_{side}"].diff(dim=0) for side in options.offsets}
        lengths = exact.get("seq_len_q", queries), exact.get("seq_len_kv", keys)
        self.is_query = visible_keys(queries, 1, lengths[0], 1)
        self.visible = visible_keys(queries, keys, *lengths, **options.settings) & (exact.get("mask", 1) != 0)
        self.visible = self.visible.expand(options.shape)

        def operand(port):
            values = known[port].to(dtype)
            if f"page_table_{port}" in known:
                values = values.map(lambda end: unpaged(end, exact[f"page_table_{port}"], keys))
            return self.multiplied(values.map(lambda end: end.repeat_interleave(heads // end.shape[1], 1)))

        self.q, self.k, self.v = map(operand, "qkv")
        self.scores = product(self.q, transposed(self.k)) * self.scale
        self.slopes = 1
        if options.cap:
            capped = (self.scores * (1 / options.cap)).through(torch.tanh)
            self.scores, self.slopes = capped * options.cap, (-capped.square() + 1).approximate()
        if "bias" in known:
            self.scores += known["bias"].to(self.working)
        if options.settings["alibi"]:
            self.scores += Interval.exactly(alibi_bias(heads, queries, keys)).to(self.working).approximate()
        self.dropout = 1
        if probability := options.settings["dropout_probability"]:
            factors = dropout_factors(options.shape, probability, int(exact["seed"]), int(exact["offset"]))
            self.dropout = Interval.exactly(factors).to(self.working).approximate()

    def multiplied(self, x):
        return x.widened(self.tf32_error * x.magnitude) if self.tf32_error else x

    def rounded(self, x):
        """To the operands' type, at any scale above its own."""
        info = torch.finfo(self.dtype)
        return self.multiplied(x.widened(info.eps / 2 * (x.magnitude + info.smallest_normal * (x.magnitude > 0))))

    def weights(self, stats):
        shifted = self.scores - stats.map(lambda end: end.nan_to_num(neginf=0))
        return shifted.map(lambda end: end.where(self.visible, -1e30)).through(torch.exp)

    def forward(self):
        """o and the statistics."""
        sink = self.known["sink"].to(self.working) if "sink" in self.known else Interval.exactly(-math.inf)
        largest = self.scores.magnitude.where(self.visible, 0).amax(-1, keepdim=True)
        largest = largest.maximum(sink.magnitude.nan_to_num(posinf=0))
        error = self.scores.eps * (16 * largest + 2 * self.visible.shape[-1] + 16)

        def total(scores, logit):
            logarithm = scores.where(self.visible, -math.inf).logsumexp(-1, keepdim=True).logaddexp(logit)
            return logarithm.where(self.is_query, -math.inf)

        low, high = total(self.scores.low, sink.low) - error, total(self.scores.high, sink.high) + error
        stats = Interval(low, high, self.working)
        o = product(self.rounded(self.weights(stats) * self.dropout), self.v).approximate()
        return self.options.packed("q", o), self.options.packed("q", stats)

    def backward(self):
        """The gradients, by port."""
        known, stats = self.known, self.known["stats"].to(self.working)
        do, weights = self.multiplied(known["do"].to(self.dtype)), self.weights(stats)
        delta = (known["o"].to(self.working) * known["do"].to(self.working)).sum(stats.shape)
        ds = weights * (product(do, transposed(self.v)) * self.dropout - delta)

        def of_group(port, gradient):
            shape = known[port].shape
            grouped = gradient.map(lambda end: end.unflatten(1, (shape[1], -1)))
            return self.options.packed("kv", grouped.linear(lambda end: end.sum(2), math.prod(stats.shape[1:3])))

        d_products = self.rounded(ds * self.slopes)
        gradients = {
            "dq": self.options.packed("q", product(d_products, self.k) * self.scale),
            "dk": of_group("k", product(transposed(d_products), self.q) * self.scale),
            "dv": of_group("v", product(transposed(self.rounded(weights * self.dropout)), do)),
        }
        if "bias" in known:
            gradients["d_bias"] = ds.sum(known["bias"].shape)
        if "sink" in known:
            share = known["sink"].to(self.working) - stats.map(lambda end: end.where(self.is_query, 1e30))
            gradients["d_sink"] = -(share.through(torch.exp) * delta).sum(known["sink"].shape)
        return gradients


def divisor(rng, heads):
    return rng.choice([count for count in range(1, heads + 1) if heads % count == 0])


def _sketched(sketch):
    """The options, the inputs by port, and the operands' type."""
    if sketch.chance(0.5):
        q = sketch.pick(lambda value: value.rank == 4 and value.dtype in FLOATS and value.shape[1] <= 16)
    else:
        shape = sketch.randint(1, 2), sketch.randint(1, 4), sketch.randint(1, 40), sketch.choice(HEAD_SIZES[:6])
        q = sketch.input(shape, sketch.choice(FLOATS))
    (batch, heads, queries, size), keys = q.shape, sketch.randint(1, 40)
    options = Options(sketch, (batch, heads, queries, keys), size, may_pack=True)
    q = sketch.operand(options.rows("q", heads, size), q.dtype) if "q" in options.offsets else q
    ports = {"q": q, "scale": sketch.scalar(options.scale, 4)}
    ports |= {f"ragged_offset_{side}": sketch.holding(offsets.int()) for side, offsets in options.offsets.items()}
    for port, own_size in (("k", size), ("v", sketch.choice([size, 8]))):
        ports[port] = sketch.operand(options.rows("kv", divisor(sketch, heads), own_size), q.dtype)
    for port, shape in options.shapes.items():
        if port.startswith("seq_len"):
            most = queries if port == "seq_len_q" else keys
            ports[port] = sketch.holding(torch.tensor(sketch.choices(range(most + 1), k=batch)).view(shape).int())
        elif port == "mask":
            ports[port] = sketch.operand(shape, torch.bool, suits=lambda value: value.expected.is_exact)
        else:
            ports[port] = sketch.operand(shape, sketch.choice(FLOATS))
    if options.settings["dropout_probability"]:
        ports |= {port: sketch.scalar(sketch.getrandbits(40), 4, torch.int64) for port in ("seed", "offset")}
    return options, ports, q.dtype


def attention(sketch):
    options, ports, dtype = _sketched(sketch)
    o, stats = Reference(options, {port: value.expected for port, value in ports.items()}, dtype).forward()
    ports["o"] = sketch.result(o)
    if stats.low.isfinite().all() and sketch.chance(0.5):
        ports["stats"] = sketch.result(stats, stats.working)
    sketch.add("SDPA_FORWARD", **options.setters(ports, dtype))


def attention_backward(sketch):
    options, ports, dtype = _sketched(sketch)
    o, stats = Reference(options, {port: value.expected for port, value in ports.items()}, dtype).forward()
    ports["o"], ports["do"] = sketch.holding(o.middle.to(dtype)), sketch.operand(o.shape, dtype)
    ports["stats"] = sketch.holding(stats.middle.nan_to_num(neginf=0).to(stats.working))
    gradients = Reference(options, {port: value.expected for port, value in ports.items()}, dtype).backward()
    telling = {port: gradient for port, gradient in gradients.items() if is_telling(gradient)}
    ports |= {port: sketch.result(gradient) for port, gradient in telling.items() if sketch.chance(0.85)}
    sketch.add("SDPA_BACKWARD", **options.setters(ports, dtype))


def _drawn(layer, may_page):
    """The options and the inputs by port. Lengths and page numbers get any byte, so many are out of range."""
    require(layer.dtype in FLOATS)
    sizes = [size for size in HEAD_SIZES if size <= 2 * layer.size.channels]
    k_size = layer.choice(sizes)
    v_size = layer.choice([k_size, k_size, layer.choice(sizes)])
    batch, heads = layer.choice([1, 2, 3, 7]), layer.choice([1, 2, 3, 6, 8])
    longest = math.isqrt(min(4 * layer.size.elements, MOST_SCORES) // (batch * heads))
    queries, keys = (layer.choice([1, *layer.choices(range(2, longest + 1), k=5)]) for _ in range(2))
    require(batch * heads * max(queries, keys) * max(k_size, v_size) <= 4 * layer.size.elements)
    k_heads, paged = divisor(layer, heads), layer.choice([None, None, "k", "v"]) if may_page else None
    options = Options(layer, (batch, heads, queries, keys), k_size, may_pack=not paged)
    ports = {"q": layer.operand(options.rows("q", heads, k_size))}
    ports |= {f"ragged_offset_{side}": layer.holding(offsets) for side, offsets in options.offsets.items()}
    for port, own_heads, size in (
        ("k", k_heads, k_size),
        ("v", layer.choice([k_heads, divisor(layer, heads)]), v_size),
    ):
        if port == paged:
            page_size = layer.choice([1, 3, 16])
            ports[port] = layer.input((100, own_heads, page_size, size))
            ports[f"page_table_{port}"] = layer.input((batch, 1, math.ceil(keys / page_size), 1), torch.int32)
        else:
            ports[port] = layer.operand(options.rows("kv", own_heads, size))
    ports["scale"] = layer.tensor((1, 1, 1, 1), layer.working, const_value=options.scale)
    for port, shape in options.shapes.items():
        if port == "mask":
            mask = layer.tensor(shape, torch.bool, virtual=True)
            ports[port] = layer.apply("CMP_GE", mask, layer.input(shape), layer.input(shape))
        else:
            ports[port] = layer.input(shape, torch.int32 if port.startswith("seq_len") else None)
    if options.settings["dropout_probability"]:
        ports |= {port: layer.input((1, 1, 1, 1), torch.int64, by_value=port == "seed") for port in ("seed", "offset")}
    return options, ports


def _add(layer, kind, options, ports, results, of):
    """Add an operation. `of` gives its results' intervals from a Reference, and is called once for a set of data."""
    latest = {}

    def intervals(known):
        if latest.get("known") is not known:
            values = {port: known[desc] for port, desc in ports.items() if port != "scale"}
            tf32 = any(choice.uses_tf32 for choice in known.choices)
            latest.update(known=known, results=of(Reference(options, values, layer.dtype, tf32)))
        return latest["results"]

    given = ports | results
    rng_dump = given.pop("rng_dump", None)  # the builders have no setter for it
    layer.operations.append(replace(operation(kind, **options.setters(given, layer.dtype)), rng_dump=rng_dump))
    for port, desc in results.items():
        layer.rules[desc] = lambda known, port=port: intervals(known)[port]


def _add_forward(layer, options, ports, results):
    def of(reference):
        found = dict(zip(("o", "stats"), reference.forward(), strict=True))
        if "rng_dump" in results:
            found["rng_dump"] = Interval.exactly((reference.dropout.high != 0).double()).to(reference.working)
        return found

    _add(layer, "SDPA_FORWARD", options, ports, results, of)


def attention_layer(layer):
    options, ports = _drawn(layer, may_page=True)
    results = {"o": layer.result((*ports["q"].shape[:3], ports["v"].shape[3]))}
    if layer.chance(0.5):
        results["stats"] = layer.tensor((*ports["q"].shape[:3], 1), layer.working)
    if options.settings["dropout_probability"] and layer.chance(0.75):
        results["rng_dump"] = layer.tensor(options.shape, layer.working)
    _add_forward(layer, options, ports, results)
    return results["o"]


def attention_gradient_layer(layer):
    """After the forward pass, since random statistics would let the weights overflow."""
    options, ports = _drawn(layer, may_page=False)
    o = layer.tensor((*ports["q"].shape[:3], ports["v"].shape[3]), layer.dtype, virtual=True)
    saved = {"o": o, "stats": layer.tensor((*ports["q"].shape[:3], 1), layer.working, virtual=True)}
    _add_forward(layer, options, ports, saved)
    results = {"dq": layer.result(ports["q"].shape)}
    for gradient, port in (("dk", "k"), ("dv", "v"), ("d_bias", "bias"), ("d_sink", "sink")):
        if port in ports and layer.chance(0.85):
            results[gradient] = layer.tensor(ports[port].shape, layer.output_type)
    _add(layer, "SDPA_BACKWARD", options, ports | saved | {"do": layer.input(o.shape)}, results, Reference.backward)
    return results["dq"]
