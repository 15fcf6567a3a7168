// The Work of a send, a receive or a barrier.
#pragma once

#include "request_work.hpp"

namespace stagewire {

class Transfer final : public RequestWork {
public:
    // A transfer that is ready to be posted.
    struct Draft {
        c10::intrusive_ptr<Transfer> work;
        sw_operation_t operation;
        at::Tensor dense; // owns the operation's shape
    };

    // A receive that is `postedLater` reserves its memory, so that nothing is packed from it
    // meanwhile. A barrier that `blocks` has a handle that the program never sees, and any barrier
    // adds its place among the group's barriers to the origin's number.
    static Draft send(const at::Tensor &tensor, int destination, int tag, const Origin &origin);
    static Draft receive(const at::Tensor &tensor, int source, int tag, const Origin &origin,
                         bool postedLater);
    static void post(sw_group_t *group, const Draft &draft);
    static void post(sw_group_t *group, const std::vector<Draft> &batch);
    static c10::intrusive_ptr<Transfer> barrier(sw_group_t *group, const Origin &origin,
                                                bool blocks);

    Transfer(c10d::OpType type, const char *title, const at::Tensor &tensor, const Origin &origin);

    // As Request's, but one that is withdrawn needs no wait afterwards.
    bool cancelAndConsume();

    int sourceRank() const override;
    std::vector<at::Tensor> result() override;

private:
    void adopt(sw_request_t *request);
    bool isReceive() const
    {
        return opType_ == c10d::OpType::RECV || opType_ == c10d::OpType::RECVANYSOURCE;
    }
    bool onFailedWait(sw_status_t status, Timeout waited) override;

    bool blocks_ = false;
    std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> result_;
};

} // namespace stagewire
