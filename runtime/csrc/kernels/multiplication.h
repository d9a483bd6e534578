// A batch of matrix products on all threads, for linear layers and convolutions alike.
#pragma once

#include "operand.h"

namespace tilegrad {

struct Multiplication {
  // The result does not depend on the number of threads.
  void run(Call& call) const;

  Index batch, rows, columns, depth;
  bool rounds;  // both operands to bfloat16, whatever they are stored as
  Operand a, b, result;
  Operand bias = {};  // one row, for a plain result, or else one column, whose column step is 0

  // A thin product that is added, as a low-rank adapter's is. There is no batch then.
  struct Term {
    Matrix a, b;
    Index depth;
  } term = {};
};

}  // namespace tilegrad
