// A worker in C++: it minimises (w - 3)² with SGD on the servers. docs/gateway.md says how to build it.
//
//     client HOST:PORT

#include <grpcpp/grpcpp.h>

#include <cstdlib>
#include <cstring>
#include <iostream>

#include "kvstore.grpc.pb.h"

using namespace gradmill::v1;

void authorize(grpc::ClientContext &context) {
    context.set_wait_for_ready(true);
    if (const char *token = std::getenv("GRADMILL_TOKEN"))
        context.AddMetadata("authorization", std::string("Bearer ") + token);
}

template <class Request, class Response>
Response call(KVStore::Stub &kv,
              grpc::Status (KVStore::Stub::*method)(grpc::ClientContext *, const Request &, Response *),
              const Request &request) {
    grpc::ClientContext context;
    authorize(context);
    Response response;
    if (const grpc::Status status = (kv.*method)(&context, request, &response); !status.ok()) {
        std::cerr << "error: " << status.error_message() << '\n';
        std::exit(1);
    }
    return response;
}

void set_scalar(Tensor *tensor, float value) {
    tensor->mutable_key()->set_name("w");
    tensor->set_data(&value, sizeof value);
}

int main(int argc, char **argv) {
    const char *address = argc > 1 ? argv[1] : "127.0.0.1:9092";
    const auto kv = KVStore::NewStub(grpc::CreateChannel(address, grpc::InsecureChannelCredentials()));

    // If this process dies, the stream ends, and the job learns of it.
    grpc::ClientContext attachment;
    authorize(attachment);
    const auto stream = kv->Attach(&attachment, AttachRequest());
    AttachResponse attached;
    stream->Read(&attached);

    float w = 0;
    InitRequest init;
    set_scalar(init.add_tensors(), w);
    init.mutable_options()->set_reduce("mean");
    init.mutable_options()->mutable_optimizer()->set_name("sgd");
    init.mutable_options()->mutable_optimizer()->set_lr(0.25);
    call(*kv, &KVStore::Stub::Init, init);

    for (int round = 0; round < 30; round++) {
        PushPullRequest step;
        set_scalar(step.add_tensors(), 2 * (w - 3));
        step.set_round(round);
        std::memcpy(&w, call(*kv, &KVStore::Stub::PushPull, step).tensors(0).data().data(), sizeof w);
    }
    std::cout << "worker " << attached.info().rank() << " has w = " << w << '\n';
    call(*kv, &KVStore::Stub::Close, CloseRequest());
}
