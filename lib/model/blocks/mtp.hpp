// A multi-token prediction (MTP) module, as in DeepSeek-V3. From the hidden state that predicts a
// token, and that token's embedding, it makes the hidden state that predicts the token after it:
//
//     norm(blocks(projection([norm(embedded) | norm(hidden)])))
//
// The model's own head reads that, and so can the module itself, to look one token further.
#pragma once

#include <memory>
#include <vector>

#include "model/blocks/block.hpp"
#include "model/linear/linear.hpp"

namespace ftune {

class Mtp {
 public:
  // Both are [tokens, width], in the weights' type, and so are their gradients.
  struct Inputs {
    Tensor embedded;
    Tensor hidden;
  };
  struct Kept {
    Inputs inputs;
    std::vector<Saved> blocks;
    Tensor last_stream;
  };

  Mtp(const MtpDescription& description, std::vector<std::unique_ptr<const Block>> blocks,
      Builder& builder);

  // Writes the next hidden state to `output`.
  Kept forward(Inputs inputs, const Tensor& output, const Pass& pass) const;
  // From the gradient of `output` to those of the inputs. It adds to the parameters' gradients.
  Inputs backward(Kept kept, const Tensor& gradient, const Pass& pass) const;

 private:
  Tensor side_by_side(const Inputs& inputs) const;

  ops::Norm embedding_norm_;
  ops::Norm hidden_norm_;
  Linear projection_;
  std::vector<std::unique_ptr<const Block>> blocks_;
  ops::Norm final_norm_;
  at::ScalarType stream_type_;
  std::int64_t margin_ = 0;
};

}  // namespace ftune
