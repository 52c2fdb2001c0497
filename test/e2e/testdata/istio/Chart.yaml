apiVersion: v2
name: cni
description: Stands in for the release that people switch from. It has that release's names, and its agent does nothing.
version: 0.0.0
