// Streams an answer from Tokenwire.
//
//	buf generate && go mod tidy
//	go run . localhost:50051 "Why is the sky blue?"
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "chat/gen/tokenwire/v1"
)

// gRPC retries a call only until its first message, so nothing is printed twice. It cannot tell a
// refusal from a crash that the request has caused, so a call gets two attempts: docs/retries.md.
const serviceConfig = `{
	"loadBalancingConfig": [{"round_robin": {}}],
	"retryThrottling": {"maxTokens": 10, "tokenRatio": 0.1},
	"methodConfig": [{
		"name": [{"service": "tokenwire.v1.GenerationService"}],
		"retryPolicy": {
			"maxAttempts": 2,
			"initialBackoff": "0.2s",
			"maxBackoff": "2s",
			"backoffMultiplier": 2,
			"retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED", "CANCELLED"]
		}
	}]
}`

func main() {
	log.SetFlags(0)
	if len(os.Args) != 3 {
		log.Fatal("usage: chat TARGET QUESTION")
	}
	if err := ask(os.Args[1], os.Args[2]); err != nil {
		log.Fatal(err)
	}
}

func ask(target, question string) error {
	conn, err := grpc.NewClient(target,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultServiceConfig(serviceConfig))
	if err != nil {
		return err
	}
	defer conn.Close()

	// The deadline is for the whole answer. Cancelling frees the server's slot.
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	stream, err := pb.NewGenerationServiceClient(conn).Generate(ctx, &pb.GenerateRequest{
		Input: &pb.GenerateRequest_Chat{Chat: &pb.Chat{
			Messages: []*pb.Message{{Role: pb.Role_ROLE_USER, Content: question}},
		}},
		Sampling: &pb.Sampling{Temperature: proto.Float64(0)},
		Stopping: &pb.Stopping{MaxTokens: proto.Int32(200)},
	})
	if err != nil {
		return explain(err, nil)
	}

	var finish pb.FinishReason
	for {
		chunk, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return explain(err, stream.Trailer().Get("tokenwire-error"))
		}
		fmt.Print(chunk.GetText())
		finish = chunk.GetFinishReason()
	}
	fmt.Println()
	if finish != pb.FinishReason_FINISH_REASON_EOS {
		log.Printf("cut short: %s", finish)
	}
	return nil
}

// A status with no reason came from gRPC or from a proxy, not from Tokenwire.
func explain(err error, reason []string) error {
	failure := status.Convert(err)
	return fmt.Errorf("status %d [%s]: %s", failure.Code(), strings.Join(reason, ""), failure.Message())
}
