#include "engine/model/buffers.h"

namespace temper::engine {

Buffers Buffers::WithRows(int64_t rows) const {
  Buffers fewer = *this;
  fewer.rows_ = rows;
  return fewer;
}

Arena& Buffers::For(int stage) const {
  const Home home = homes_[first_stage_ + stage];
  return home == Home::kDevice ? arenas_.kept
         : home == Home::kHost ? arenas_.stashed
                               : arenas_.lasting;
}

Tensor Buffers::ByToken(Arena& arena, DType dtype, int64_t rows, int64_t width) const {
  const Tensor matrix = arena.Matrix(dtype, rows, width);
  if (&arena == &arenas_.stashed) arenas_.stashed_by_token.push_back(matrix);
  return matrix;
}

Tensor Buffers::Plain(Arena& arena, int64_t width) const {
  return ByToken(arena, settings_.dtype, rows_, width);
}

Operand Buffers::WithFp8(Tensor plain, Arena& arena, DType type, int64_t width) const {
  if (!shape().fp8) return plain;
  return {plain, ByToken(arena, type, rows_, width), {}, Scale()};
}

Operand Buffers::WithTransposed(Operand operand, Arena& arena, DType type) const {
  if (!shape().fp8) return operand;
  operand.transposed = arena.Matrix(type, operand.cols(), rows_);
  if (operand.scale.empty()) operand.scale = Scale();
  return operand;
}

Operand Buffers::GemmInput(Arena& arena, int64_t width, bool plain) const {
  return WithFp8(plain || !shape().fp8 ? Plain(arena, width) : Tensor(), arena, DType::kE4M3,
                 width);
}

Operand Buffers::GemmGradient(Tensor plain, const LinearSlots& slots) const {
  const Operand rows = WithFp8(plain, transient(), DType::kE5M2, slots.weight.rows);
  return slots.trained ? WithTransposed(rows, transient(), DType::kE5M2) : rows;
}

Tensor Buffers::Scale() const { return arenas_.scales.Vector(DType::kF32, shape().fp8 ? 1 : 0); }

LoraBuffers Buffers::ForLora(const LinearSlots& slots) const {
  if (slots.parts.empty()) return {};
  return {ByToken(WithInput(), settings_.dtype, settings_.tokens, slots.a.rows),
          Plain(transient(), slots.a.rows),
          config_.lora->dropout > 0 ? Plain(transient(), slots.a.cols) : Tensor()};
}

Operand TokensOf(const Operand& x, int64_t first, int64_t count) {
  const auto rows = [&](Tensor form) { return form.empty() ? Tensor() : form.Rows(first, count); };
  return {rows(x.plain), rows(x.fp8),
          x.transposed.empty() ? Tensor() : x.transposed.Cols(first, count), x.scale};
}

}  // namespace temper::engine
