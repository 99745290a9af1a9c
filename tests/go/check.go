// Command check verifies checkpoints and proofs with Go's sumdb packages.
// It reads JSON from standard input, and prints true or false for each case.
package main

import (
	"encoding/json"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

// A proofCase is a consistency proof from OldCheckpoint to Checkpoint or,
// if OldCheckpoint is empty, an inclusion proof of Line at Index.
type proofCase struct {
	Checkpoint    string      `json:"checkpoint"`
	OldCheckpoint string      `json:"older"`
	Line          string      `json:"line"`
	Index         int64       `json:"index"`
	Hashes        []tlog.Hash `json:"hashes"`
}

// verifyCheckpoint checks the signature of signedNote, and returns its tree size and root hash.
func verifyCheckpoint(signedNote string, verifier note.Verifier) (int64, tlog.Hash, error) {
	verifiedNote, err := note.Open([]byte(signedNote), note.VerifierList(verifier))
	if err != nil {
		return 0, tlog.Hash{}, err
	}
	// The lines of a checkpoint are its origin, its tree size and its root hash.
	lines := strings.Split(verifiedNote.Text, "\n")
	size, err := strconv.ParseInt(lines[1], 10, 64)
	if err != nil {
		return 0, tlog.Hash{}, err
	}
	root, err := tlog.ParseHash(lines[2])
	return size, root, err
}

func verifyProof(proof proofCase, verifier note.Verifier) error {
	size, root, err := verifyCheckpoint(proof.Checkpoint, verifier)
	if err != nil {
		return err
	}
	if proof.OldCheckpoint == "" {
		leafHash := tlog.RecordHash([]byte(proof.Line))
		return tlog.CheckRecord(proof.Hashes, size, root, proof.Index, leafHash)
	}
	oldSize, oldRoot, err := verifyCheckpoint(proof.OldCheckpoint, verifier)
	if err != nil {
		return err
	}
	return tlog.CheckTree(proof.Hashes, size, root, oldSize, oldRoot)
}

func main() {
	var input struct {
		VerifierKey string      `json:"key"`
		Cases       []proofCase `json:"cases"`
	}
	if err := json.NewDecoder(os.Stdin).Decode(&input); err != nil {
		log.Fatal(err)
	}
	verifier, err := note.NewVerifier(input.VerifierKey)
	if err != nil {
		log.Fatal(err)
	}
	for _, proof := range input.Cases {
		fmt.Println(verifyProof(proof, verifier) == nil)
	}
}
