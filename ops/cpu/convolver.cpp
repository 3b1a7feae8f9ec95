#include "ops/cpu/convolver.h"

#include <omp.h>

#include <oneapi/dnnl/dnnl.hpp>

#include "ops/cpu/patches.h"
#include "ops/error.h"

namespace lockstep::ops::cpu {
namespace {

using Kind = Convolve::Kind;
using Layout = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;

const dnnl::engine& engine() {
  static const dnnl::engine cpu(dnnl::engine::kind::cpu, 0);
  return cpu;
}

bool has_avx512() {
  const auto wanted = static_cast<unsigned>(dnnl::cpu_isa::avx512_core);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & wanted) == wanted;
}

void execute(const dnnl::primitive& primitive,
             const std::unordered_map<int, dnnl::memory>& arrays) {
  thread_local dnnl::stream stream(engine());
  omp_set_num_threads(1);
  primitive.execute(stream, arrays);
  stream.wait();
}

dnnl::memory array_at(const Layout& layout, const float* values) {
  return {layout, engine(), const_cast<float*>(values)};
}

// oneDNN 3 dropped the descriptor that came before the primitive's.
template <class Primitive, class... Arguments>
auto describer(Arguments... arguments) {
  return [=](const auto&... hint) {
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);  // Threads share the primitive.
#if DNNL_VERSION_MAJOR >= 3
    return typename Primitive::primitive_desc(engine(), arguments..., hint..., attributes);
#else
    return typename Primitive::primitive_desc(typename Primitive::desc(arguments...), attributes,
                                              engine(), hint...);
#endif
  };
}

// Enough for the weights to be worth fetching, and little enough for the second-level cache.
Index samples_in_tile(const Convolve& op) {
  const Index sample =
      op.window.pixels_in() * op.window.channels + op.window.pixels_out() * op.filters();
  return std::clamp<Index>(std::max(2 * kTaskValues, op.window.patch() * op.filters()) / sample, 1,
                           8);
}

// oneDNN would pad the few channels of a first layer to a whole vector, and work on the padding.
void thin_weight_gradient(ThreadPool& alone, const Convolve& op, Range pixels, Floats out) {
  constexpr Index kPixels = 1024;
  thread_local Scratch room;
  for (Index first = pixels.begin; first < pixels.end; first += kPixels) {
    const Range some{first, std::min(first + kPixels, pixels.end)};
    const Floats patches = room.take(some.size() * op.window.patch());
    write_patches(op.window, op.images.get<float>(), some, 0.0F, patches);
    run(alone, Matmul{{Tensor(patches).with_columns(op.window.patch()), true},
                      {op.grad_output.row_range(some)},
                      Tensor(out).with_columns(op.filters()),
                      first > pixels.begin});
  }
}

// At a stride of 1, the gradient of the images is itself a convolution, with mirrored filters.
Convolve as_forward(const Convolve& op, Floats mirrored) {
  const Window& window = op.window;
  for (Index tap = 0; tap < window.taps(); ++tap) {
    const float* from =
        &op.weights.get<float>()[(window.taps() - 1 - tap) * window.channels * op.filters()];
    for (Index channel = 0; channel < window.channels; ++channel) {
      for (Index filter = 0; filter < op.filters(); ++filter)
        mirrored[(tap * op.filters() + filter) * window.channels + channel] = *from++;
    }
  }
  const auto back = [](const Slide& slide) {
    return Slide{slide.out, slide.in, slide.size, 1, slide.size - 1 - slide.pad};
  };
  return {.window = {back(window.down), back(window.across), op.filters()},
          .images = op.grad_output,
          .weights = Tensor(mirrored).with_columns(window.channels),
          .out = op.out};
}

// oneDNN 2 has faster forward kernels than backward ones. Mirroring must cost little beside them.
bool goes_faster_forward(const Convolve& op) {
  const auto is_plain = [](const Slide& slide) {
    return slide.stride == 1 && slide.pad < slide.size;
  };
  return DNNL_VERSION_MAJOR < 3 && op.kind == Kind::kInputGradient && has_avx512() &&
         is_plain(op.window.down) && is_plain(op.window.across) &&
         op.samples() * op.window.pixels_in() >= 2048;
}

}  // namespace

// One of a convolution's three arrays, as Lockstep keeps it and as oneDNN wants it.
class Convolver::Port {
 public:
  Port() = default;
  Port(int argument, const Layout& ours, const Layout& theirs, bool is_result)
      : argument_(argument),
        from_(is_result ? theirs : ours),
        to_(is_result ? ours : theirs),
        theirs_(theirs) {
    if (ours != theirs)
      reorder_ = dnnl::reorder(dnnl::reorder::primitive_desc(engine(), from_, engine(), to_));
  }

  Index size() const { return static_cast<Index>(theirs_.get_size() / sizeof(float)); }
  bool differs() const { return static_cast<bool>(reorder_); }
  std::pair<int, dnnl::memory> at(const float* values) const {
    return {argument_, array_at(theirs_, values)};
  }

  void convert(const float* from, float* to) const {
    if (!differs()) return void(std::copy_n(from, size(), to));
    execute(reorder_, {{DNNL_ARG_FROM, array_at(from_, from)}, {DNNL_ARG_TO, array_at(to_, to)}});
  }

  const float* theirs(const float* ours, Scratch& room) const {
    if (!differs()) return ours;
    float* converted = room.take(size()).data();
    convert(ours, converted);
    return converted;
  }

 private:
  int argument_ = 0;
  Layout from_;
  Layout to_;
  Layout theirs_;
  dnnl::reorder reorder_;
};

struct Convolver::Plan {
  Plan(const Convolve& op, Index samples) {
    const Slide& down = op.window.down;
    const Slide& across = op.window.across;
    const dnnl::memory::dims sizes[] = {{samples, op.window.channels, down.in, across.in},
                                        {op.filters(), op.window.channels, down.size, across.size},
                                        {samples, op.filters(), down.out, across.out}};
    const auto layout = [&](int array, Tag tag) {
      return Layout(sizes[array], dnnl::memory::data_type::f32, tag);
    };
    const auto after = [](const Slide& slide) {
      return std::max<Index>(0, slide.start_of(slide.out - 1) + slide.size - slide.in);
    };
    // With AVX-512 its kernels for our own layout are as fast, and nothing needs reordering.
    const Tag pixels = has_avx512() ? Tag::nhwc : Tag::any;
    const auto describe = [&]<class Primitive>(const Primitive& /*which*/, auto... first) {
      return describer<Primitive>(
          first..., dnnl::algorithm::convolution_direct, layout(0, pixels), layout(1, Tag::any),
          layout(2, pixels), dnnl::memory::dims{down.stride, across.stride},
          dnnl::memory::dims{down.pad, across.pad}, dnnl::memory::dims{after(down), after(across)});
    };
    const auto adopt = [&](const dnnl::primitive_desc& chosen, int of_images, int of_weights,
                           int of_outputs) {
      const auto port = [&](int argument, int array, Tag ours, Kind result_of) {
        return Port(argument, layout(array, ours),
                    chosen.query_md(dnnl::query::exec_arg_md, argument), op.kind == result_of);
      };
      primitive = dnnl::primitive(chosen);
      scratchpad = chosen.scratchpad_desc();
      images = port(of_images, 0, Tag::nhwc, Kind::kInputGradient);
      weights = port(of_weights, 1, Tag::hwio, Kind::kWeightGradient);
      outputs = port(of_outputs, 2, Tag::nhwc, Kind::kForward);
    };
    omp_set_num_threads(1);
    const auto forward = describe(dnnl::convolution_forward(), dnnl::prop_kind::forward_training)();
    if (op.kind == Kind::kForward) {
      adopt(forward, DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST);
    } else if (op.kind == Kind::kInputGradient) {
      adopt(describe(dnnl::convolution_backward_data())(forward), DNNL_ARG_DIFF_SRC,
            DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_DST);
    } else {
      adopt(describe(dnnl::convolution_backward_weights())(forward), DNNL_ARG_SRC,
            DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_DST);
    }
  }

  // Takes oneDNN's layouts.
  void convolve(const float* its_images, const float* its_weights, const float* its_outputs) const {
    thread_local Scratch pad;
    const Floats room =
        pad.take(ceil_div(static_cast<Index>(scratchpad.get_size()), sizeof(float)));
    execute(primitive, {images.at(its_images),
                        weights.at(its_weights),
                        outputs.at(its_outputs),
                        {DNNL_ARG_SCRATCHPAD, array_at(scratchpad, room.data())}});
  }

  // `filters` are in oneDNN's layout. `result` is the tile's part of op.out, or a weight gradient.
  void run_tile(const Convolve& op, Index first, const float* filters, float* result) const {
    thread_local std::array<Scratch, 3> room;
    const float* x =
        op.kind == Kind::kInputGradient
            ? nullptr
            : images.theirs(
                  &op.images.get<float>()[first * op.window.pixels_in() * op.window.channels],
                  room[0]);
    const float* y =
        op.kind == Kind::kForward
            ? nullptr
            : outputs.theirs(
                  &op.grad_output.get<float>()[first * op.window.pixels_out() * op.filters()],
                  room[1]);
    const Port& made = x == nullptr ? images : y == nullptr ? outputs : weights;
    float* raw = made.differs() ? room[2].take(made.size()).data() : result;
    convolve(x == nullptr ? raw : x, &made == &weights ? raw : filters, y == nullptr ? raw : y);
    if (made.differs()) made.convert(raw, result);
  }

  dnnl::primitive primitive;
  Layout scratchpad;
  Port images;
  Port weights;
  Port outputs;
};

const Convolver::Plan& Convolver::plan_for(const Convolve& op, Index samples) {
  std::shared_ptr<Plan>& plan = plans_[{op.kind, op.window, op.filters(), samples}];
  try {
    if (!plan) plan = std::make_shared<Plan>(op, samples);
  } catch (const dnnl::error& error) {
    fail("oneDNN cannot convolve images of [{}, {}, {}] with {} filters of {}x{}: {}.",
         op.window.down.in, op.window.across.in, op.window.channels, op.filters(),
         op.window.down.size, op.window.across.size, error.what());
  }
  return *plan;
}

void Convolver::convolve(ThreadPool& pool, const Convolve& op) {
  if (goes_faster_forward(op))
    return convolve(pool, as_forward(op, mirrored_.take(op.weights.size())));
  const Index tile = std::min(samples_in_tile(op), op.samples());
  const Index tiles = ceil_div(op.samples(), tile);
  // The last tile may be shorter, and then oneDNN may choose other layouts for it.
  const std::array plans{&plan_for(op, tile), &plan_for(op, op.samples() - (tiles - 1) * tile)};
  const auto which = [&](Index number) {
    return number + 1 == tiles && plans[1] != plans[0] ? 1 : 0;
  };
  if (op.kind != Kind::kWeightGradient) {
    const Index offset = round_up(plans[0]->weights.size(), 16);
    float* filters = weights_.take(offset + plans[1]->weights.size()).data();
    for (int i = 0; i <= which(tiles - 1); ++i)
      plans[i]->weights.convert(op.weights.get<float>(), filters + i * offset);
    const Index pixels = op.out.rows / op.samples();
    return pool.for_each_with_chore(tiles, [&](Index number) {
      const Range rows{number * tile * pixels,
                       std::min((number + 1) * tile, op.samples()) * pixels};
      const Tensor out = op.out.row_range(rows);
      plans[which(number)]->run_tile(op, number * tile, filters + which(number) * offset,
                                     out.get<float>());
      if (!op.epilogue.empty())
        run_here(Pointwise{out, out, op.epilogue.block(rows, {0, out.columns})});
    });
  }
  const Index size = op.out.size();
  const Index parts = std::min<Index>(tiles, 16);
  const Floats partials = weights_.take(parts * size);
  pool.for_each_with_chore(parts, [&](Index part) {
    thread_local Scratch room;
    ThreadPool alone(1);
    const Floats sum = partials.subspan(part * size, size);
    if (op.window.channels <= 4)
      return thin_weight_gradient(
          alone, op, piece_of({0, op.samples() * op.window.pixels_out()}, part, parts), sum);
    const Range own = piece_of({0, tiles}, part, parts);
    for (Index number = own.begin; number < own.end; ++number) {
      const Floats result = number == own.begin ? sum : room.take(size);
      plans[which(number)]->run_tile(op, number * tile, nullptr, result.data());
      if (number > own.begin) run(alone, add(sum, result, sum));
    }
  });
  run(pool, ColumnSums{Tensor(partials).with_columns(size), op.out.flat(), op.accumulate});
}

}  // namespace lockstep::ops::cpu
