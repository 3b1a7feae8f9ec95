#include "src/model/window.h"

#include "ops/base/error.h"

namespace lockstep {

ops::Window window_of(const LayerSetup& setup, bool pools) {
  const Shape& image = setup.input;
  if (image.size() != 2 && image.size() != 3)
    refuse(
        "it takes images of shape [height, width] or [height, width, channels], not {}. reshape "
        "can make them.",
        format_shape(image));
  const Sides size = setup.arguments.sides("size");
  const Sides stride = setup.arguments.sides("stride", pools ? size : Sides{1, 1});
  const std::string pad = setup.arguments.word("pad", pools ? "valid" : "same");
  const bool counted = pad != "same" && pad != "valid";
  if (counted && pad.find_first_not_of("0123456789x") != std::string::npos)
    refuse(R"(pad is same, valid or a number, not "{}".)", printable(pad));
  const Sides pads = counted ? parse_sides(pad, 0) : Sides{0, 0};
  const auto slide = [&](size_t axis) {
    ops::Slide side{image[axis], 0, size[axis], stride[axis], pads[axis]};
    if (side.size > side.in + 2 * side.pad) {
      refuse("its kernel of {}x{} is larger than its image of {}x{}.{}", size[0], size[1], image[0],
             image[1], pad == "same" ? " If that is meant, give pad as a number." : "");
    }
    if (side.pad >= side.size) refuse("pad must be less than the size of the kernel.");
    side.out = (side.in + 2 * side.pad - side.size) / side.stride + 1;
    if (pad == "same") {  // Keras's rule: the odd pixel goes after the image.
      side.out = ceil_div(side.in, side.stride);
      side.pad = std::max<Index>(0, side.start_of(side.out - 1) + side.size - side.in) / 2;
    }
    return side;
  };
  return {slide(0), slide(1), image.size() == 3 ? image[2] : 1};
}

}  // namespace lockstep
