// Every op's arithmetic but the codecs'. See README.md.
#include "ops/math/layers.inl"

// The other files depend on layers.inl.
#include "ops/math/images.inl"
#include "ops/math/losses.inl"
#include "ops/math/norms.inl"
#include "ops/math/rows.inl"
#include "ops/math/sequences.inl"
#include "ops/math/update.inl"
