// Vectorized loads and stores of the four element types.
#ifndef ORDPOOL_CUDA_SIMD_PACK_CUH_
#define ORDPOOL_CUDA_SIMD_PACK_CUH_

#include <type_traits>

#include "cuda/simd/ordered_keys.cuh"

namespace ordpool::cuda {

// An optimization barrier. Each access relative to `pointer` then takes one 32-bit multiply-add,
// where the compiler would otherwise recompute the 64-bit address.
template <class T>
ORDPOOL_DEVICE T* HidePointer(T* pointer) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
#endif
  return pointer;
}

// An optimization barrier against loop-invariant code motion, which would spill registers.
ORDPOOL_DEVICE int HideValue(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// V consecutive elements that are loaded or stored by one instruction. They are converted on
// access, so that a thread issues all its loads before it waits for any.
template <class T, int V>
class Pack {
  // Half-precision elements are held in pairs, one pair per register.
  static constexpr int kPerWord = sizeof(T) == 2 && V > 1 ? 2 : 1;
  using Word = std::conditional_t<kPerWord == 2, typename TwoLanes<T>::Value, T>;
  template <int Bytes>
  using Bits = std::conditional_t<
      Bytes == 2, uint16_t,
      std::conditional_t<Bytes == 4, uint32_t, std::conditional_t<Bytes == 8, uint2, uint4>>>;

 public:
  static ORDPOOL_DEVICE Pack Load(const T* source) {
    return BitCast<Pack>(__ldg(reinterpret_cast<const Bits<sizeof(Pack)>*>(source)));
  }
  ORDPOOL_DEVICE void Store(T* target) const {
    // A plain assignment may compile to one store per word.
    __stwb(reinterpret_cast<Bits<sizeof(Pack)>*>(target), BitCast<Bits<sizeof(Pack)>>(*this));
  }

  static ORDPOOL_DEVICE Pack FromValues(const Accumulator<T> (&values)[V]) {
    Pack pack;
#pragma unroll
    for (int v = 0; v < V; v += kPerWord) {
      pack.words_[v / kPerWord] = BitCast<Bits<sizeof(Word)>>(Round(values + v));
    }
    return pack;
  }
  static ORDPOOL_DEVICE Pack Broadcast(Accumulator<T> value) {
    Accumulator<T> values[V];
#pragma unroll
    for (int v = 0; v < V; ++v) values[v] = value;
    return FromValues(values);
  }

  ORDPOOL_DEVICE Accumulator<T> operator[](int v) const {
    const Word word = BitCast<Word>(words_[v / kPerWord]);
    if constexpr (kPerWord == 2) {
      return TwoLanes<T>::Get(word, v % 2);
    } else {
      return Accumulator<T>(word);
    }
  }

  ORDPOOL_DEVICE void ApplyRelu() {
#pragma unroll
    for (auto& bits : words_) {
      const Word word = BitCast<Word>(bits);
      if constexpr (kPerWord == 2) {
        bits = BitCast<Bits<4>>(TwoLanes<T>::Max(word, TwoLanes<T>::FromFloats(0, 0)));
      } else {
        bits = BitCast<Bits<sizeof(T)>>(T(cuda::ApplyRelu(Accumulator<T>(word))));
      }
    }
  }

  // Zeroes `grads` where the element is not positive.
  ORDPOOL_DEVICE void ApplyReluGrad(Accumulator<T> (&grads)[V]) const {
#pragma unroll
    for (int v = 0; v < V; ++v) grads[v] = (*this)[v] > 0 ? grads[v] : 0;
  }

  // The elements from `v` on, for the lane model `L`.
  template <class L>
  ORDPOOL_DEVICE typename L::Value GetLanes(int v) const {
    if constexpr (L::kSize == 2) {
      return BitCast<Word>(words_[v / 2]);
    } else {
      return (*this)[v];
    }
  }

 private:
  static ORDPOOL_DEVICE Word Round(const Accumulator<T>* values) {
    if constexpr (kPerWord == 1) {
      return T(*values);
    } else {
      return TwoLanes<T>::FromFloats(values[0], values[1]);
    }
  }

  Bits<sizeof(Word)> words_[V / kPerWord];
};

}  // namespace ordpool::cuda

#endif  // ORDPOOL_CUDA_SIMD_PACK_CUH_
