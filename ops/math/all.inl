// Every op's arithmetic but the codecs'. See README.md.
#include "ops/math/layers.inl"

// These build on it.
#include "ops/math/images.inl"
#include "ops/math/losses.inl"
#include "ops/math/norms.inl"
#include "ops/math/rows.inl"
#include "ops/math/sequences.inl"
#include "ops/math/update.inl"
